"""Select, rename and freeze inputs and outputs."""

from collections.abc import Collection, Mapping
from functools import partial
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import Outcome, PassError
from ..context import Context, Tensors
from ..edit import EditOutcome
from ..graph import inference, traversal
from ..graph.rewriter import Rewriter
from .interface import assign_names, get_named_value, index_by_name

if TYPE_CHECKING:
    from . import Freeze, Rename, Select


def select_values(model: ir.Model, options: Select, context: Context) -> Outcome:
    graph, node_count = model.graph, traversal.count_nodes(model)
    values, old_outputs = index_by_name(traversal.iter_defined_values(graph)), index_by_name(graph.outputs)
    inputs, outputs = (
        [get_named_value(values, name, "select", "tensor") for name in names]
        for names in (options.inputs, options.outputs or old_outputs)
    )
    old_inputs, old_required = dict.fromkeys(graph.inputs), traversal.get_required_graph_inputs(graph)
    _declare_tensors(
        model, [value for value in (*inputs, *outputs) if not value.is_graph_input() and not value.is_graph_output()]
    )
    new_inputs = _cut_tensors([value for value in inputs if value not in old_inputs])
    graph.outputs[:] = [new_inputs.get(value, value) for value in outputs]
    rewriter = Rewriter(model)
    rewriter.remove_dead_nodes(graph)
    selected_inputs = set(inputs)
    needed = [value for value in old_inputs if rewriter.is_live(value) and value not in selected_inputs]
    if inputs and (missing := [value.name for value in needed if not value.is_initializer()]):
        raise PassError(f"select: the outputs also depend on {missing}. Add them to `inputs`.", "missing_input")
    graph.inputs[:] = [*(new_inputs.get(value, value) for value in inputs), *needed]
    rewriter.remove_unused_initializers()
    if list(graph.inputs) == list(old_inputs) and list(index_by_name(graph.outputs)) == list(old_outputs):
        return Outcome(model, False, "the model has these inputs and outputs already")
    input_names, output_names = list(index_by_name(graph.inputs)), list(index_by_name(graph.outputs))
    removed_inputs = [value for value in old_required if not value.is_graph_input()]
    kept_outputs = [name for name in output_names if name in old_outputs]
    removed_count = node_count - traversal.count_nodes(model)
    return EditOutcome(
        model,
        True,
        f"{', '.join(input_names)} to {', '.join(output_names)}; {removed_count} nodes removed",
        {"nodes_removed": removed_count},
        notes=tuple(f"The input {value.name!r} was removed." for value in removed_inputs),
        convert_outputs=partial(_select_tensors, set(kept_outputs)) if kept_outputs else None,
        convert_feed=None if new_inputs else partial(_select_tensors, set(input_names)),
    )


def _select_tensors(names: Collection[str], tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name in names}


def _declare_tensors(model: ir.Model, values: list[ir.Value]) -> None:
    """Give the internal `values` the inferred type and shape that an input or output must declare."""
    if not values:
        return
    annotated = model.clone()
    inference.annotate_model(annotated)
    inferred = index_by_name(traversal.iter_defined_values(annotated.graph))
    for value in values:
        source = inferred[value.name or ""]
        value.type, value.shape = source.type or value.type, value.shape if source.shape is None else source.shape
        if value.type is None or value.shape is None:
            message = f"select: the type or rank of {value.name!r} cannot be inferred. Choose a neighboring tensor."
            raise PassError(message, "unknown_type")


def _cut_tensors(values: list[ir.Value]) -> dict[ir.Value, ir.Value]:
    """Return for each of the internal `values` a new input, which takes its name and its consumers."""
    new_inputs = {value: ir.Value(name=value.name, type=value.type, shape=value.shape) for value in values}
    traversal.replace_uses(new_inputs)
    for value in values:
        value.name = f"{value.name}_replaced"
    return new_inputs


def rename_values(model: ir.Model, options: Rename, context: Context) -> Outcome:
    values = index_by_name((*model.graph.inputs, *model.graph.outputs))
    names = {get_named_value(values, old, "rename", "input or output"): new for old, new in options.names.items()}
    if all(value.name == name for value, name in names.items()):
        return Outcome(model, False, "the model has these names already")
    assign_names(model, names, "rename")
    rename_tensors = partial(_rename_tensors, options.names)
    return EditOutcome(
        model,
        True,
        ", ".join(f"{old} to {new}" for old, new in options.names.items()),
        convert_outputs=rename_tensors,
        convert_feed=rename_tensors,
        restore_feed=partial(_rename_tensors, {new: old for old, new in options.names.items()}),
    )


def _rename_tensors(names: Mapping[str, str], tensors: Tensors) -> Tensors:
    return {names.get(name, name): tensor for name, tensor in tensors.items()}


def freeze_weights(model: ir.Model, options: Freeze, context: Context) -> Outcome:
    graph = model.graph
    weights = index_by_name(value for value in graph.inputs if value.is_initializer())
    for name in options.keep:
        get_named_value(weights, name, "freeze", "overridable weight")
    frozen = weights.keys() - options.keep
    if not frozen:
        return Outcome(model, False, "no weight is listed as an input")
    graph.inputs[:] = [value for value in graph.inputs if value.name not in frozen]
    summary = f"{len(frozen):,} weight{'s' * (len(frozen) != 1)} removed from the inputs"
    return EditOutcome(model, True, summary, {"weights_frozen": len(frozen)}, convert_outputs=dict)
