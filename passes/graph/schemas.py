"""Operator type signatures, from the schemas of ONNX and of ONNX Runtime's contrib operators."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir


@dataclass(frozen=True)
class FormalParameter:
    """One input or output of an operator."""

    type_variable: str
    """Parameters that share a variable, such as `T`, must have the same type."""
    allowed_types: frozenset[str]
    """Types in ONNX's notation, such as `tensor(float16)`."""


@dataclass(frozen=True)
class OperatorSignature:
    """The formal parameters of an operator. The last input and the last output are treated as variadic."""

    inputs: tuple[FormalParameter, ...]
    outputs: tuple[FormalParameter, ...]
    onnx_schema: onnx.defs.OpSchema | None
    """ONNX's schema. None for an operator that only ONNX Runtime defines."""

    def get_input(self, index: int) -> FormalParameter:
        return self.inputs[min(index, len(self.inputs) - 1)]

    def get_output(self, index: int) -> FormalParameter:
        return self.outputs[min(index, len(self.outputs) - 1)]


def get_signature(node: ir.Node, opsets: Mapping[str, int]) -> OperatorSignature | None:
    """Return the signature of `node` in `opsets`, or None if neither ONNX nor ONNX Runtime defines it."""
    return _find_signature(node.domain, node.op_type, opsets.get(node.domain, 1))


def is_defined(domain: str, op_type: str, opsets: Mapping[str, int]) -> bool:
    """Return whether ONNX or ONNX Runtime defines the operator in `opsets`."""
    return _find_signature(domain, op_type, opsets.get(domain, 1)) is not None


def format_type(value_type: ir.TypeProtocol) -> str:
    """Return `value_type` in the notation of schemas."""
    if isinstance(value_type, ir.SequenceType):
        return f"seq({format_type(value_type.elem_type)})"
    if isinstance(value_type, ir.OptionalType):
        return f"optional({format_type(value_type.elem_type)})"
    return f"tensor({value_type.dtype.name.lower()})" if isinstance(value_type, ir.TensorType) else repr(value_type)


@cache
def _find_signature(domain: str, op_type: str, version: int) -> OperatorSignature | None:
    if onnx.defs.has(op_type, version, domain):
        schema = onnx.defs.get_schema(op_type, version, domain)
        return _create_signature(schema, "type_str", schema)
    candidates = [
        schema for schema in _load_runtime_schemas().get((domain, op_type), ()) if schema.since_version <= version
    ]
    newest = max(candidates, key=lambda schema: schema.since_version, default=None)
    return None if newest is None else _create_signature(newest, "typeStr", None)


def _create_signature(schema: Any, variable_key: str, onnx_schema: onnx.defs.OpSchema | None) -> OperatorSignature:
    inputs, outputs = (
        tuple(FormalParameter(getattr(formal, variable_key), frozenset(formal.types)) for formal in formals)
        for formals in (schema.inputs, schema.outputs)
    )
    return OperatorSignature(inputs, outputs, onnx_schema)


@cache
def _load_runtime_schemas() -> Mapping[tuple[str, str], list[Any]]:
    # Only ONNX Runtime has the contrib schemas. This is a declared exception to the import contracts.
    from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

    schemas = defaultdict(list)
    for schema in get_all_operator_schema():
        schemas[schema.domain, schema.name].append(schema)
    return schemas
