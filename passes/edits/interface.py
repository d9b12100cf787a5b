"""Look up and replace the inputs and outputs of a model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import onnx_ir as ir

from ..base import PassError, format_suggestion
from ..context import Context
from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.opset_conversion import convert_model

_MIN_OPSET = 11
"""The first opset with negative axes, GatherElements and ScatterND."""


def index_by_name(values: Iterable[ir.Value]) -> dict[str, ir.Value]:
    return {value.name or "": value for value in values}


def get_named_value(values: Mapping[str, ir.Value], name: str, edit: str, kind: str) -> ir.Value:
    if name not in values:
        raise PassError(f"{edit}: the model has no {kind} {name!r}. {format_suggestion(name, values)}", "unknown_name")
    return values[name]


def assign_names(model: ir.Model, names: Mapping[ir.Value, str], edit: str) -> None:
    """Rename the inputs and outputs in `names`. An internal value that has one of the new names gives it up."""
    graph, new_names = model.graph, set(names.values())
    name_counts = Counter(names.get(value, value.name) for value in {*graph.inputs, *graph.outputs})
    if duplicate := next((name for name in sorted(new_names) if name_counts[name] > 1), None):
        message = f"{edit}: two inputs or outputs would be named {duplicate!r}. Give one another name with `rename`."
        raise PassError(message, "duplicate_name")
    generator = traversal.NameGenerator(model)
    for subgraph in traversal.iter_graphs(graph):
        for value in traversal.iter_defined_values(subgraph):
            if value.name in new_names:
                value.name = generator.create_unique_name(f"{value.name}_internal")
    for value, name in names.items():
        value.name = name


def raise_opset(model: ir.Model, context: Context) -> tuple[ir.Model, tuple[str, ...]]:
    """Return `model` at an opset that has the operators of the edits, with a note if it had to be converted."""
    opset = model.opset_imports.setdefault("", _MIN_OPSET)
    if opset >= _MIN_OPSET:
        return model, ()
    return convert_model(model, _MIN_OPSET, context), (f"The opset was raised from {opset} to {_MIN_OPSET}.",)


def create_builder(model: ir.Model, edit: str) -> NodeBuilder:
    return NodeBuilder(traversal.NameGenerator(model), model.opset_imports[""], edit)


def declare_value(value: ir.Value, dtype: ir.DataType | None, shape: Iterable[object] | None) -> ir.Value:
    value.type = None if dtype is None else ir.TensorType(dtype)
    value.shape = None if shape is None else ir.Shape(list(shape))  # type: ignore[arg-type]
    return value


def replace_outputs(
    model: ir.Model, builder: NodeBuilder, old: Sequence[ir.Value], new: Mapping[str, ir.Value]
) -> None:
    """Append the nodes of `builder`, and put the outputs `new` at the index of the first of `old`."""
    graph = model.graph
    builder.insert_nodes(graph[-1])
    index = min(map(list(graph.outputs).index, old))
    outputs = [value for value in graph.outputs if value not in old]
    graph.outputs[:] = [*outputs[:index], *new.values(), *outputs[index:]]
    for value in old:
        if value.producer():  # The declaration is unverified, and runtimes would propagate it to the new nodes.
            value.shape = None
    assign_names(model, {value: name for name, value in new.items()}, builder.prefix or "")
