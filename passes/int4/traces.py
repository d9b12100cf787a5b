"""Specialize a model to the If branches that its feeds take, so that their layers can run as segments."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..context import Context, Tensors
from ..graph import traversal
from ..simulation import deterministic_random
from .segments import SegmentRunner, create_run_state


@dataclass(frozen=True)
class Trace:
    """A private copy of a model, and the feeds for which it equals that model. Nodes keep their names."""

    model: ir.Model
    feeds: Sequence[Tensors]


def create_traces(
    model: ir.Model, feeds: Sequence[Tensors], node_names: Collection[str | None], context: Context
) -> list[Trace]:
    """Inline every If that contains one of `node_names`. Nodes in the body of a Loop or Scan stay there."""
    if deterministic_random.has_random_ops(model):
        model = deterministic_random.replace_random_ops(model)
        feeds = [{**feed, **deterministic_random.create_batch_feed(index)} for index, feed in enumerate(feeds)]
    return list(_split_trace(Trace(model.clone(), feeds), node_names, context)) if feeds else []


def _split_trace(trace: Trace, node_names: Collection[str | None], context: Context) -> Iterator[Trace]:
    for index, node in enumerate(trace.model.graph):
        branches = traversal.get_subgraphs(node) if traversal.is_op(node, "If") else []
        if not any(inner.name in node_names for branch in branches for inner in traversal.iter_nodes(branch)):
            continue
        targets = [traversal.get_required_input(node, 0)]
        states = [create_run_state(trace.model, feed) for feed in trace.feeds]
        runs = SegmentRunner(trace.model, states, targets, context).compute_values(targets)
        conditions = [bool(tensors[0].item()) for _, tensors in runs]
        for condition in dict.fromkeys(conditions):
            model = trace.model.clone()
            _inline_branch(model, model.graph[index], "then_branch" if condition else "else_branch")
            feeds = [feed for feed, taken in zip(trace.feeds, conditions, strict=True) if taken == condition]
            yield from _split_trace(Trace(model, feeds), node_names, context)
        return
    yield trace


def _inline_branch(model: ir.Model, node: ir.Node, attribute_name: str) -> None:
    branch, names = node.attributes[attribute_name].as_graph(), traversal.NameGenerator(model)
    nodes, results, initializers = list(branch), list(branch.outputs), list(branch.initializers.values())
    values = list(traversal.iter_defined_values(branch))
    branch.outputs.clear()
    branch.initializers.clear()
    branch.remove(nodes)
    for value in values:
        value.name = names.create_unique_name(value.name or "")
    for value in initializers:
        model.graph.register_initializer(value)
    copies = [ir.node("Identity", [result], name=names.create_unique_name("Identity")) for result in results]
    for copy, output in zip(copies, node.outputs, strict=True):
        copy.outputs[0].name, copy.outputs[0].type = output.name, output.type
        output.replace_all_uses_with(copy.outputs[0], replace_graph_outputs=True)
    node.prepend([*nodes, *copies])
    model.graph.remove(node)
