"""The messages of the TFLite benchmark's profile (`tensorflow/lite/profiling/proto/profiling_info.proto`)."""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_PACKAGE = "tflite.profiling"
_Field = descriptor_pb2.FieldDescriptorProto

# Fields are numbered from 1 in this order, and "*" marks a repeated one. Text is declared as bytes, which is the
# same on the wire: TFLite does not check that its tensor names are UTF-8.
_MESSAGES = {
    "BenchmarkProfilingData": {
        "model_name": "bytes",
        "init_profile": "ModelProfilingData",
        "runtime_profile": "ModelProfilingData",
    },
    "ModelProfilingData": {
        "subgraph_profiles": "*SubGraphProfilingData",
        "delegate_profiles": "*DelegateProfilingData",
    },
    "SubGraphProfilingData": {"subgraph_name": "bytes", "subgraph_index": "int32", "per_op_profiles": "*OpProfileData"},
    "DelegateProfilingData": {"delegate_name": "bytes", "per_op_profiles": "*OpProfileData"},
    "OpProfileData": {
        "node_type": "bytes",
        "inference_microseconds": "OpProfilingStat",
        "mem_kb": "OpProfilingStat",
        "times_called": "int64",
        "name": "bytes",
        "run_order": "int64",
    },
    "OpProfilingStat": {
        **dict.fromkeys(["first", "last", "avg"], "int64"),
        **dict.fromkeys(["stddev", "variance"], "float"),
        **dict.fromkeys(["min", "max", "sum", "count"], "int64"),
    },
}


def create_benchmark_message() -> Any:
    """An empty `BenchmarkProfilingData`."""
    return _build_benchmark_class()()


@cache
def _build_benchmark_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="profiling_info.proto", package=_PACKAGE)
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for field_number, (name, declared_type) in enumerate(fields.items(), start=1):
            type_name = declared_type.removeprefix("*")
            label = _Field.LABEL_OPTIONAL if type_name == declared_type else _Field.LABEL_REPEATED
            field = message.field.add(name=name, number=field_number, label=label)
            if type_name in _MESSAGES:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{_PACKAGE}.{type_name}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{type_name.upper()}")
    # A pool of our own cannot clash with TensorFlow's messages, should the caller have imported those.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.BenchmarkProfilingData"))
