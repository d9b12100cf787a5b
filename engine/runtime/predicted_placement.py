"""The placement of a model on an absent target: its compiler's answer if one ran, and else that of its rules."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from burnish.passes import inlining

from ..results.placement import Placement
from ..results.records import Row
from ..targets.registry import TARGETS, Target
from ..targets.rules.prediction import SupportPrediction, predict_support
from .placement import count_partitions, describe_provider_fallback


def predict_placement(row: Row, model: ir.Model, target: Target) -> Row:
    """Return `row` with the placement and refusal that the operator support rules of `target` predict."""
    model = inlining.create_inlined_copy(model)
    prediction = predict_support(model, target)
    unsupported = prediction.reasons
    notes: list[str] = []
    cpu_nodes = tuple(unsupported)
    if target.fallback_target and unsupported:
        fallback = TARGETS[target.fallback_target]
        cpu_nodes = tuple(name for name in unsupported if fallback.find_unsupported_reasons(prediction.nodes[name]))
        notes += describe_provider_fallback(fallback.provider, [name for name in unsupported if name not in cpu_nodes])
    on_target = prediction.nodes.keys() - unsupported.keys()
    partitions = count_partitions(model.graph, on_target, unsupported)
    placement = Placement(target.provider, None, len(on_target), cpu_nodes, partitions, tuple(notes))
    return replace(row, placement=placement, refusal=_find_refusal(prediction, target))


def _find_refusal(prediction: SupportPrediction, target: Target) -> str | None:
    fatal = (
        f"will reject or miscompute node {name!r}: {entry.reason}"
        for name, reasons in prediction.reasons.items()
        for entry in reasons
        if entry.fatal
    )
    problem = next(fatal, None)
    if problem is None and prediction.reasons and len(prediction.reasons) == len(prediction.nodes):
        problem = "takes none of the model's nodes, so all would run on the CPU"
    hint = f"`burnish inspect MODEL --target {target.name}` gives the reasons."
    return problem and f"By its operator support rules, {target.name} {problem}. {hint}"


def apply_compiler_placement(row: Row, rows: Sequence[Row]) -> Row:
    """Return `row` with the placement that a `compile` row after it reports, unless `row` ran on the target."""
    later_rows = rows[next(index for index, other in enumerate(rows) if other is row) + 1 :]
    compiled = {other.component: other for other in later_rows if "partitions" in other.counts}.values()
    if row.placement is None or row.placement.device or len(compiled) < max(len(row.components), 1):
        return row
    cpu_nodes = tuple(name for other in compiled for finding in other.findings for name in finding.nodes)
    # An engine holds every node, and its compiler gives no count.
    node_count = row.placement.target_nodes + len(row.placement.cpu_nodes)
    target_nodes = sum(other.counts.get("target_nodes", 0) for other in compiled) or node_count
    partitions = sum(other.counts["partitions"] for other in compiled)
    return replace(
        row, placement=Placement(row.placement.provider, None, target_nodes, cpu_nodes, partitions, is_compiled=True)
    )
