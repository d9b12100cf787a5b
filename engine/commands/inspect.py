"""Summarize a model's interface, operators and weights, and its compatibility with a target."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import onnx_ir as ir

from burnish.passes import base, list_attention_blocks, traversal

from ..models.bundle import ModelBundle
from ..models.components import find_bundle_auxiliary_files, find_component_files
from ..models.locator import locate_model
from ..models.reader import get_model_files, read_raw_model
from ..results.inspection import AttentionEntry, Inspection, InterfaceEntry, TargetCompatibility, WeightSummary
from ..support.errors import ModelError, RecipeError
from ..support.files import compute_total_size
from ..support.progress import Progress
from ..targets.registry import CPU, Target
from ..targets.spec import TargetSpec
from ..tasks.selection import create_task
from .compatibility import check_compatibility

__all__ = ["AttentionEntry", "Inspection", "InterfaceEntry", "TargetCompatibility", "WeightSummary", "inspect_model"]

_SILENT_PROGRESS = Progress()


def inspect_model(model: str | Path, target: str | None = None, progress: Progress = _SILENT_PROGRESS) -> Inspection:
    """Summarize `model`, a path or `hf://` URI. With `target`, also list its unsupported nodes."""
    try:
        entry = None if target is None else TargetSpec(provider=target).target
    except ValueError as error:
        raise RecipeError(str(error), "unknown_target") from None
    path = locate_model(str(model), progress)
    progress.set_status(f"Reading {path.name}")
    files = find_component_files(path)
    models = {name: read_raw_model(file) for name, file in files.items()}
    components = {name: _inspect_file(files[name], source, entry, progress) for name, source in models.items()}
    bundle = ModelBundle(
        models, find_bundle_auxiliary_files(path), {name: files[name].name for name in files if path.is_dir()}
    )
    try:
        task = create_task(bundle, None, {}, None, str(model)).name
    except ModelError:
        if path.is_dir():
            raise
        task = "forward"
    first, *others = components.values()
    if not others:
        return replace(first, model=str(model), task=task)
    operators = sum((Counter(component.operators) for component in components.values()), Counter[str]())
    return replace(
        first,
        model=str(model),
        size_bytes=sum(component.size_bytes for component in components.values()),
        inputs=(),
        outputs=(),
        node_count=operators.total(),
        operators=dict(operators.most_common()),
        weights=_summarize_weights([body for source in models.values() for body in traversal.get_root_graphs(source)]),
        target=None,
        attention=(),
        task=task,
        components={
            name: replace(each, model=files[name].relative_to(path).as_posix()) for name, each in components.items()
        },
    )


def _inspect_file(path: Path, source: ir.Model, entry: Target | None, progress: Progress) -> Inspection:
    bodies = traversal.get_root_graphs(source)
    operators = Counter(_get_qualified_op_type(node) for body in bodies for node in traversal.iter_nodes(body))
    # Up to IR version 3, every initializer had to be listed as an input, and none could be overridden.
    inputs = source.graph.inputs if source.ir_version > 3 else traversal.get_required_graph_inputs(source.graph)
    return Inspection(
        model=path.name,
        size_bytes=compute_total_size(get_model_files(source)),
        producer=" ".join(filter(None, (source.producer_name, source.producer_version))),
        ir_version=source.ir_version,
        opsets={domain or "ai.onnx": version for domain, version in source.opset_imports.items()},
        inputs=tuple(map(_describe_value, inputs)),
        outputs=tuple(map(_describe_value, source.graph.outputs)),
        node_count=operators.total(),
        operators=dict(operators.most_common()),
        weights=_summarize_weights(bodies),
        attention=_list_attention(source, entry or CPU),
        target=None if entry is None else check_compatibility(path, source, entry, progress),
    )


def _list_attention(model: ir.Model, target: Target) -> tuple[AttentionEntry, ...]:
    try:
        return tuple(AttentionEntry(**asdict(block)) for block in list_attention_blocks(model, target.capabilities))
    except base.BurnishError:  # The local functions cannot be inlined, which does not prevent the summary.
        return ()


def _get_qualified_op_type(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _describe_value(value: ir.Value) -> InterfaceEntry:
    shape = None if value.shape is None else tuple(s if isinstance(s, int) else s.value for s in value.shape)
    has_default = value.is_graph_input() and value.is_initializer()
    return InterfaceEntry(value.name or "", _format_type(value.type), shape, has_default)


def _format_type(value_type: ir.TypeProtocol | ir.DataType | None) -> str:
    if value_type is None:
        return "unknown"
    if isinstance(value_type, ir.DataType):
        return {"FLOAT": "float32", "DOUBLE": "float64"}.get(value_type.name, value_type.name.lower())
    if isinstance(value_type, ir.SequenceType):
        return f"sequence of {_format_type(value_type.elem_type)}"
    return ("optional " if isinstance(value_type, ir.OptionalType) else "") + _format_type(value_type.elem_type)


def _summarize_weights(bodies: list[ir.Graph]) -> dict[str, WeightSummary]:
    by_type = defaultdict(list)
    for tensor in (tensor for body in bodies for tensor in _iter_constants(body)):
        by_type[_format_type(tensor.dtype)].append(tensor)
    totals = {
        name: WeightSummary(len(group), sum(tensor.size for tensor in group), sum(tensor.nbytes for tensor in group))
        for name, group in by_type.items()
    }
    return dict(sorted(totals.items(), key=lambda item: -item[1].size_bytes))


def _iter_constants(root: ir.Graph) -> Iterator[ir.TensorProtocol]:
    for graph in traversal.iter_graphs(root):
        yield from (value.const_value for value in graph.initializers.values() if value.const_value is not None)
        for node in graph:
            attribute = node.attributes.get("value") if traversal.is_op(node, "Constant") else None
            if attribute is not None and not attribute.is_ref():
                yield attribute.as_tensor()
