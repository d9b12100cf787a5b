"""The kernels of a provider, by operator, version and type. scripts/generate_kernel_tables.py writes the tables."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources

import onnx
import onnx_ir as ir

from burnish.passes import capabilities, schemas

type TypeConstraints = Mapping[str, frozenset[str]]
"""The element types of each type variable, in ONNX's notation."""

_KNOWN_DOMAINS = ("", "ai.onnx.ml", "com.microsoft")


def check_kernel(table_name: str, display_name: str, node: ir.Node) -> Iterator[capabilities.UnsupportedReason]:
    """Yield a reason if the table has no kernel for `node`. It is fatal if the CPU provider has none either."""
    if node.domain not in _KNOWN_DOMAINS:
        if table_name != "cpu":
            yield capabilities.UnsupportedReason(f"{display_name} has no {_get_key(node)} operator", "operator")
        return
    if not (mismatch := _find_mismatch(table_name, node)):
        return
    description, code = mismatch
    has_cpu_kernel = table_name != "cpu" and not _find_mismatch("cpu", node)
    schema = _find_schema(node)
    has_definition = schema and (schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]
    # The operators of a definition, such as Less and Clip, mostly lack bf16 kernels too.
    has_bf16_input = any(value is not None and value.dtype == ir.DataType.BFLOAT16 for value in node.inputs)
    if not has_cpu_kernel and has_definition and not has_bf16_input:
        return  # ONNX Runtime inlines the operator's definition.
    fixed_by = "opset" if code in ("max_opset", "min_opset") else None
    yield capabilities.UnsupportedReason(f"{display_name} {description}", code, fixed_by, fatal=not has_cpu_kernel)


def _find_mismatch(table_name: str, node: ir.Node) -> tuple[str, str] | None:
    """Return the description and code of the missing kernel, or None if there is a kernel."""
    key = _get_key(node)
    if not (kernels := _load_table(table_name).get(key)):
        return f"has no {key} operator", "operator"
    if (opset := _get_opset(node)) is None:
        return None
    schema = _find_schema(node)
    # An operator that ONNX does not define in this opset is ONNX Runtime's own, in version 1.
    version = schema.since_version if schema else 1
    if version not in kernels:
        code = "max_opset" if version > min(kernels) else "min_opset"
        return f"has no kernel for {key} in opset {opset}, only for {_format_versions(kernels)}", code
    for variable, type_name in _iter_types(node, opset):
        allowed = kernels[version].get(variable)
        # ONNX Runtime wraps an fp16 node in casts if the CPU has only an fp32 kernel.
        is_upcast = table_name == "cpu" and type_name == "float16" and "float" in (allowed or ())
        if allowed is not None and type_name not in allowed and not is_upcast:
            return f"has no {key} kernel for {type_name}", "dtype"
    return None


def _iter_types(node: ir.Node, opset: int) -> Iterator[tuple[str, str]]:
    """Yield the type variable and element type of each tensor of `node` whose type is known."""
    if (signature := schemas.get_signature(node, {node.domain: opset})) is None:
        return
    for values, get_parameter in ((node.inputs, signature.get_input), (node.outputs, signature.get_output)):
        for index, value in enumerate(values):
            if value is not None and value.name and isinstance(value.type, ir.TensorType):
                yield get_parameter(index).type_variable, value.type.dtype.name.lower()


def _format_versions(kernels: Mapping[int, TypeConstraints]) -> str:
    return f"its version{'s' * (len(kernels) > 1)} {', '.join(map(str, sorted(kernels)))}"


def _get_key(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def _get_opset(node: ir.Node) -> int | None:
    return node.version or (node.graph.opset_imports.get(node.domain) if node.graph is not None else None)


def _find_schema(node: ir.Node) -> onnx.defs.OpSchema | None:
    opset = _get_opset(node) or onnx.defs.onnx_opset_version()
    is_defined = onnx.defs.has(node.op_type, opset, node.domain)
    return onnx.defs.get_schema(node.op_type, opset, node.domain) if is_defined else None


@cache
def _load_table(table_name: str) -> Mapping[str, Mapping[int, TypeConstraints]]:
    table: dict[str, dict[int, TypeConstraints]] = defaultdict(dict)
    text = resources.files(__package__).joinpath("kernels", f"{table_name}.txt").read_text(encoding="utf-8")
    for line in text.splitlines()[1:]:
        key, versions, *constraints = line.split()
        pairs = (constraint.split("=") for constraint in constraints)
        types = {variable: frozenset(type_names.split(",")) for variable, type_names in pairs}
        table[key].update(dict.fromkeys(map(int, versions.split(",")), types))
    return dict(table)
