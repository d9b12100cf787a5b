"""Profiles of small models on real ONNX Runtime, and the TFLite profile's messages built apart from the product's."""

from functools import cache

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from burnish.engine.evaluation.profiler.measurement import measure_profile
from burnish.engine.models.temporary_model_store import TemporaryModelStore
from burnish.engine.runtime.session_factory import open_session
from burnish.engine.targets.registry import CPU
from burnish.passes.capabilities import SessionSettings
from support.models import parse_model, to_ir

ONE_THREAD = SessionSettings(session={"intra_op_num_threads": 1})

_MESSAGES = {
    "BenchmarkProfilingData": "model_name 1 string; init_profile 2 ModelProfilingData; "
    "runtime_profile 3 ModelProfilingData",
    "ModelProfilingData": "subgraph_profiles 1 SubGraphProfilingData; delegate_profiles 2 DelegateProfilingData",
    "SubGraphProfilingData": "subgraph_name 1 string; subgraph_index 2 int32; per_op_profiles 3 OpProfileData",
    "DelegateProfilingData": "delegate_name 1 string; per_op_profiles 2 OpProfileData",
    "OpProfileData": "node_type 1 string; inference_microseconds 2 OpProfilingStat; mem_kb 3 OpProfilingStat; "
    "times_called 4 int64; name 5 string; run_order 6 int64",
    "OpProfilingStat": "first 1 int64; last 2 int64; avg 3 int64; stddev 4 float; variance 5 float; min 6 int64; "
    "max 7 int64; sum 8 int64; count 9 int64",
}


@cache
def build_benchmark_class():
    file = descriptor_pb2.FileDescriptorProto(name="profiling_info.proto", package="tflite.profiling")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for name, field_number, type_name in map(str.split, fields.split(";")):
            type_fields = {"type_name": type_name} if type_name in _MESSAGES else {"type": f"TYPE_{type_name.upper()}"}
            label = "LABEL_REPEATED" if name.endswith("_profiles") else "LABEL_OPTIONAL"
            message.field.add(name=name, number=int(field_number), label=label, **type_fields)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("tflite.profiling.BenchmarkProfilingData"))


def _format_op(name, node_type, avg, calls=1):
    stat = f"first: {avg} last: {avg} avg: {avg} stddev: 3 min: {avg - 5} max: {avg + 5} count: {50 * calls}"
    return (
        f'per_op_profiles {{ name: "{name}" node_type: "{node_type}" times_called: {calls} '
        f"inference_microseconds {{ {stat} }} }}"
    )


def create_tflite_benchmark():
    """A profile as the benchmark tool lays it out, with a loop, a delegate and an event that is no node."""
    init_op = _format_op("ModifyGraphWithDelegate/0", "ModifyGraphWithDelegate", 90000)
    text = f"""
    init_profile {{ subgraph_profiles {{ {init_op} }} }}
    runtime_profile {{
      subgraph_profiles {{
        subgraph_name: "main"
        {_format_op("[conv:0]:0", "CONV_2D", 1500)} {_format_op("[conv_1]:1", "CONV_2D", 500)}
        {_format_op("[a, b]:2", "WHILE", 700)}
        {_format_op("Delegate/Softmax (NC, F32):0", "Softmax (NC, F32)", 200)}
        {_format_op("AllocateTensors/0", "AllocateTensors", 100)}
      }}
      subgraph_profiles {{ subgraph_name: "body" subgraph_index: 1 {_format_op("[sum]:0", "ADD", 60, calls=10)} }}
      delegate_profiles {{ {_format_op("Delegate/Copy:4", "DelegateOpInvoke", 20)} }}
    }}"""
    return text_format.Parse(text, build_benchmark_class()())


def parse_with_node_names(text, **options):
    """A model from text in which each node is named after its first output, in capitals."""
    proto = parse_model(text, **options)
    pending = [proto.graph]
    while pending:
        for node in pending.pop().node:
            node.name = node.output[0].upper()
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    return proto


def profile_proto(proto, feed, directory, target=CPU, runs=3):
    """The normalized model and its profile."""
    model = to_ir(proto)
    path = TemporaryModelStore(directory / "stage").write_model(model)
    return model, measure_profile(
        model, lambda: open_session(path, target, ONE_THREAD, profile_directory=directory / "raw"), feed, runs=runs
    )


def get_entries_by_name(profile):
    return {row.name: row for row in profile.nodes}
