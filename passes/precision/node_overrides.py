"""The nodes that the recipe keeps in fp32, or forces to be converted."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import ClassVar, Protocol

import onnx_ir as ir

from ..base import PassError, format_suggestion
from ..graph import traversal
from ..graph.inlining import get_caller_name
from .operators import get_node_name

_NodeIndex = Mapping[str, Sequence[ir.Node]]


class NodeOverrideOptions(Protocol):
    name: ClassVar[str]

    @property
    def keep_ops(self) -> Sequence[str]: ...

    @property
    def keep_nodes(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class NodeOverrides:
    excluded_nodes: frozenset[ir.Node]
    forced_nodes: frozenset[ir.Node]


def resolve_node_overrides(
    options: NodeOverrideOptions,
    source: ir.Model,
    inlined_model: ir.Model,
    ops: Sequence[str] = (),
    nodes: Sequence[str] = (),
) -> NodeOverrides:
    """Match the kept and forced (`ops`, `nodes`) patterns in `inlined_model`. Names take precedence over types.

    A call of a local function in `source` stands for the nodes that it was inlined as.
    """
    if not any((options.keep_ops, options.keep_nodes, ops, nodes)):
        return NodeOverrides(frozenset(), frozenset())
    op_type_by_name = {node.name: node.op_type for node in traversal.iter_nodes(source.graph)}
    by_type = _build_node_index(inlined_model, lambda node: (node.op_type, op_type_by_name.get(get_caller_name(node))))
    by_name = _build_node_index(inlined_model, lambda node: (node.name, get_caller_name(node)))
    keep_ops, force_ops = _match_patterns(options.name, by_type, "ops", options.keep_ops, ops)
    keep_nodes, force_nodes = _match_patterns(options.name, by_name, "nodes", options.keep_nodes, nodes)
    return NodeOverrides(keep_nodes | (keep_ops - force_nodes), force_nodes | (force_ops - keep_nodes))


def _build_node_index(model: ir.Model, keys: Callable[[ir.Node], Iterable[str | None]]) -> _NodeIndex:
    index = defaultdict(list)
    for node in traversal.iter_nodes(model.graph):
        for key in filter(None, keys(node)):
            index[key].append(node)
    return index


def _match_patterns(
    pass_name: str, index: _NodeIndex, suffix: str, keep_patterns: Sequence[str], force_patterns: Sequence[str]
) -> tuple[frozenset[ir.Node], frozenset[ir.Node]]:
    """Return the nodes of `index` that the options `keep_{suffix}` and `force_{suffix}` match."""

    def find_nodes(option: str, pattern: str) -> list[ir.Node]:
        # An exact match comes first, since a name may contain brackets, which are special in a pattern.
        keys = [pattern] if pattern in index else [key for key in index if fnmatchcase(key, pattern)]
        if not keys:
            kind, hint = "operator type" if suffix == "ops" else "node name", format_suggestion(pattern, index)
            message = f"{pass_name}: {pattern!r} in {option}_{suffix} matches no {kind} of the model. {hint}"
            raise PassError(message, "unmatched_pattern")
        return [node for key in keys for node in index[key]]

    kept = frozenset(node for pattern in keep_patterns for node in find_nodes("keep", pattern))
    forced = frozenset(node for pattern in force_patterns for node in find_nodes("force", pattern))
    if conflicts := sorted(map(get_node_name, kept & forced)):
        message = f"{pass_name}: keep_{suffix} and force_{suffix} both match the node {conflicts[0]!r}. Narrow one."
        raise PassError(message, "conflicting_overrides")
    return kept, forced
