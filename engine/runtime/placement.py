"""Map ONNX Runtime's provider assignments back to the node names of the model."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

import onnx_ir as ir

from burnish.passes import traversal

from ..results.placement import Placement, format_provider_name
from ..targets.registry import CPU

if TYPE_CHECKING:
    from .ort_session import ProviderAssignment

# Affixes that ONNX Runtime's optimizers add to the name of a node that they replace.
_REWRITE_AFFIX_PATTERN = re.compile(r"^fused |_token_\d+$|/\w*(Fusion|Transformer)\w*/?$|_transformed$")


def compute_placement(model: ir.Model, assignments: Sequence[ProviderAssignment], provider: str) -> Placement:
    """Return the placement on `provider`, without a device name."""
    nodes = {node.name: node for node in traversal.iter_nodes(model.graph) if node.name}
    on_target = [group for group in assignments if group.provider == provider]
    on_cpu = [group for group in assignments if group.provider == CPU.provider]
    others = [group for group in assignments if group.provider not in (provider, CPU.provider)]
    other_names = list(dict.fromkeys(_iter_original_names(others, nodes)))
    target_names = dict.fromkeys(_iter_original_names(on_target, nodes))
    cpu_names = dict.fromkeys(_iter_original_names(on_cpu, nodes))
    cpu_names.update(dict.fromkeys(_iter_fused_biases(on_cpu, nodes)))
    # A compiling provider is assigned whole partitions, and a kernel-based provider single nodes.
    is_compiling_provider = any(len(group.nodes) > 1 for group in on_target)
    off_target = {*cpu_names, *other_names}
    partitions = len(on_target) if is_compiling_provider else count_partitions(model.graph, target_names, off_target)
    notes = describe_provider_fallback(others[0].provider, other_names) if others else ()
    return Placement(provider, None, len(target_names), tuple(cpu_names), max(partitions, 1), notes)


def describe_provider_fallback(provider: str, names: Sequence[str]) -> tuple[str, ...]:
    """Return a note on the nodes that a second GPU provider runs, if there are any."""
    return (
        (f"Nodes that fall back to {format_provider_name(provider)}: {len(names):,}, first {names[0]}.",)
        if names
        else ()
    )


def _iter_original_names(groups: Sequence[ProviderAssignment], nodes: Collection[str]) -> Iterator[str]:
    for name, operator in (node for group in groups for node in group.nodes):
        if name in nodes:
            yield name
        elif not _is_inserted(name, operator):
            yield _find_original_name(name, nodes) or name or operator


def _is_inserted(name: str, operator: str) -> bool:
    """Whether ONNX Runtime inserted the node as a layout change, cast or copy."""
    return name.partition("_token_")[0] == operator or name.startswith(("InsertedPrecisionFreeCast_", "Memcpy"))


def _find_original_name(name: str, nodes: Collection[str]) -> str | None:
    while name not in nodes:
        name, match_count = _REWRITE_AFFIX_PATTERN.subn("", name, count=1)
        if not match_count:
            return None
    return name


def _iter_fused_biases(groups: Sequence[ProviderAssignment], nodes: dict[str, ir.Node]) -> Iterator[str]:
    """Yield the Add nodes fused into a Gemm, whose name derives only from the MatMul."""
    for name, _ in (node for group in groups for node in group.nodes):
        if "MatMulAddFusion" in name and (original_name := _find_original_name(name, nodes)):
            yield from (consumer.name for consumer in nodes[original_name].successors() if consumer.name)


def count_partitions(graph: ir.Graph, on_target: Collection[str], on_cpu: Collection[str]) -> int:
    """Return the maximum number of transitions onto the target along any path through `graph`."""
    # For each node: (transition count so far, whether its outputs are on the target).
    states: dict[ir.Node, tuple[int, bool]] = {}
    for node in traversal.iter_nodes(graph):
        input_states = [states[producer] for producer in node.predecessors() if producer in states]
        if node.name in on_target:
            counts = (entry_count + (not is_on_target) for entry_count, is_on_target in input_states)
            states[node] = (max(counts, default=1), True)
        elif node.name in on_cpu:
            states[node] = (max((entry_count for entry_count, _ in input_states), default=0), False)
        elif input_states:  # ONNX Runtime fused the node into a neighbor.
            states[node] = max(input_states)
    return max((entry_count for entry_count, _ in states.values()), default=0)
