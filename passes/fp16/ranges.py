"""Measure activation ranges on the data. Each value is reduced to its abs max inside the graph."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ..context import PassEvaluator
from ..graph import traversal
from ..graph.probes import ProbeModel, Reduction, reduce_to_abs_max
from ..precision.mac_count import ObservedShapes, find_dynamic_shape_values
from ..precision.operators import RESHAPE_OPS, get_known_op_type, is_fp32, is_stored_weight
from ..precision.reasons import Fp32Reason
from ..precision.value_provenance import Provenance
from ..simulation.float_format import FloatFormat
from .fused_ranges import create_intermediate_reductions
from .static_analysis import StaticAnalysis

HEADROOM = 4.0
SYNTHETIC_HEADROOM = 16.0
"""The factor by which an observed abs max must be able to grow without overflow."""

_SAMPLE_BATCH_COUNT, _MIN_SAMPLED_BATCH_COUNT = 4, 16
_SAMPLE_HEADROOM = 16.0
"""With this much more headroom on a sample of the batches, the others are unlikely to change the plan."""

type BatchSeries = np.typing.NDArray[np.float64]
"""One scalar for each batch."""


@dataclass(frozen=True)
class ActivationRanges:
    abs_maxima: Mapping[ir.Value, float]
    """The largest absolute value of each activation. One that never ran, or was always 0, is left out."""
    shapes: ObservedShapes
    is_synthetic: bool
    float_format: FloatFormat
    underflow_threshold: float
    series: Mapping[Reduction, BatchSeries]
    input_shapes: Sequence[ObservedShapes]
    """For each batch, the shapes of the inputs that have a dynamic axis."""
    intermediate_maxima: Mapping[ir.Node, float]
    """For each fused node, the largest absolute value that its kernel stores between its inputs and outputs."""
    get_watched_maxima: Callable[[], Mapping[ir.Value, float] | None] | None = None
    """Set if only a sample of the batches was measured. The candidates' simulation observes the others."""

    def merge_watched_maxima(self) -> ActivationRanges | None:
        """Return the ranges on all batches, or None if the candidates have not covered them."""
        if self.get_watched_maxima is None or (watched := self.get_watched_maxima()) is None:
            return None
        maxima = {value: max(abs_max, self.abs_maxima.get(value, 0)) for value, abs_max in watched.items() if abs_max}
        return replace(self, abs_maxima={**self.abs_maxima, **maxima})

    def may_overflow(self, value: ir.Value, factor: float) -> bool:
        """Whether `value` could leave the range of fp16 if its magnitude were multiplied by `factor`."""
        return math.isinf(factor) or self.find_fp32_reason(value, factor) is Fp32Reason.OVERFLOW

    def exceeds_range(self, abs_max: float) -> bool:
        """Whether an observed `abs_max` overflows with headroom."""
        return self.float_format.overflows(abs_max * (SYNTHETIC_HEADROOM if self.is_synthetic else HEADROOM))

    def find_fp32_reason(self, value: ir.Value, factor: float = 1) -> Fp32Reason | None:
        """Return a reason if `value` times `factor` overflows with headroom, or `value` underflows."""
        if value not in self.abs_maxima:
            return None
        if self.exceeds_range(self.abs_maxima[value] * factor):
            return Fp32Reason.OVERFLOW
        return Fp32Reason.UNDERFLOW if self.abs_maxima[value] < self.underflow_threshold else None


def measure_ranges(
    model: ir.Model,
    analysis: StaticAnalysis,
    nodes: Collection[ir.Node],
    evaluator: PassEvaluator,
    extra: Collection[Reduction],
    *,
    may_sample: bool,
) -> ActivationRanges:
    """Observe the activations of `nodes`, the model's inputs and outputs, and the `extra` scalars.

    Every batch is run, unless `may_sample` and the first few are far from overflow: see `get_watched_maxima`.
    """
    inputs = traversal.get_required_graph_inputs(model.graph)
    values = dict.fromkeys(value for node in nodes for value in get_fp16_activations(node, analysis))
    values |= dict.fromkeys(filter(is_fp32, (*inputs, *model.graph.outputs)))
    reshape_sources = _map_reshape_sources(model.graph)
    abs_max_reductions = {Reduction(reshape_sources.get(value, value), reduce_to_abs_max) for value in values}
    dynamic_inputs = [each for each in inputs if isinstance(each.type, ir.TensorType) and not traversal.is_static(each)]
    intermediate_reductions = create_intermediate_reductions(nodes)
    reductions = [*abs_max_reductions, *intermediate_reductions.values(), *extra]
    probe = ProbeModel(model, reductions, {*find_dynamic_shape_values(model.graph), *dynamic_inputs})
    names = [*probe.reduction_names.values(), *probe.shape_names.values()]
    data = range(evaluator.batch_count)
    sample = [*data[:: math.ceil(len(data) / _SAMPLE_BATCH_COUNT)], *evaluator.coverage_batches]
    may_sample &= len(data) >= _MIN_SAMPLED_BATCH_COUNT and not extra and not intermediate_reductions
    may_sample &= all(value.graph is model.graph for value in values)
    batches, get_watched_maxima = list(dict.fromkeys((*sample, *data))), None
    maxima, extra_rows = np.zeros(len(probe.reduction_names)), []
    shapes: ObservedShapes = {}
    input_shapes = []
    for observed in evaluator.collect_tensors(probe.model, names, batches, repeatable=False):
        scalars = np.array([observed[name] for name in probe.reduction_names.values()], np.float64)
        maxima = np.maximum(maxima, np.where(np.isnan(scalars), np.inf, scalars))
        extra_rows.append([observed[probe.reduction_names[reduction]] for reduction in extra])
        shapes = shapes or {value: tuple(map(int, observed[name])) for value, name in probe.shape_names.items()}
        input_shapes.append({value: tuple(map(int, observed[probe.shape_names[value]])) for value in dynamic_inputs})
        is_sample_complete = may_sample and len(input_shapes) == len(sample)
        if is_sample_complete and not analysis.float_format.overflows(maxima.max() * HEADROOM * _SAMPLE_HEADROOM):
            sources = {value: reshape_sources.get(value, value) for value in values}
            if get_watched_maxima := _watch_values(evaluator, sources):
                break
    series = dict(zip(extra, np.maximum(np.array(extra_rows, np.float64), 0).T, strict=True))
    reduction_maxima = dict(zip(probe.reduction_names, map(float, maxima), strict=True))
    intermediate_maxima = {node: reduction_maxima[reduction] for node, reduction in intermediate_reductions.items()}
    value_maxima = {
        reduction.value: maximum
        for reduction, maximum in reduction_maxima.items()
        if reduction.build_nodes is reduce_to_abs_max and maximum > 0
    }
    value_maxima |= {value: value_maxima[source] for value, source in reshape_sources.items() if source in value_maxima}
    threshold = 4 * analysis.float_format.smallest_normal
    # A model that scales generated inputs down to almost nothing expects larger ones, such as 16-bit samples.
    is_input_downscaled = any(
        abs_max < threshold and analysis.provenances.get(value) is Provenance.FLOAT_INPUT
        for value, abs_max in value_maxima.items()
    )
    is_synthetic = evaluator.has_generated_inputs
    threshold = 0 if is_synthetic and is_input_downscaled else threshold
    observations = series, input_shapes, intermediate_maxima, get_watched_maxima
    return ActivationRanges(value_maxima, shapes, is_synthetic, analysis.float_format, threshold, *observations)


def _watch_values(
    evaluator: PassEvaluator, sources: Mapping[ir.Value, ir.Value]
) -> Callable[[], Mapping[ir.Value, float] | None] | None:
    """`sources` maps each value to the one whose elements it rearranges, or to itself."""
    names = {value: source.name or "" for value, source in sources.items()}
    if (get_maxima := evaluator.watch_abs_maxima(set(names.values()))) is None:
        return None
    return lambda: None if (maxima := get_maxima()) is None else {value: maxima[name] for value, name in names.items()}


def get_fp16_activations(node: ir.Node, analysis: StaticAnalysis) -> list[ir.Value]:
    """Return the fp16 inputs and outputs of `node`, except constants and masked scores."""
    signature = analysis.signatures[node]
    inputs = [node.inputs[index] for index in signature.inputs if (node, index) not in analysis.mask_inputs]
    outputs = [node.outputs[index] for index in signature.outputs]
    unmasked = (value for value in outputs if not any(use in analysis.mask_inputs for use in value.uses()))
    return [value for value in (*inputs, *unmasked) if value is not None and not is_stored_weight(value)]


def _map_reshape_sources(graph: ir.Graph) -> dict[ir.Value, ir.Value]:
    """Map each value that only rearranges an activation to that activation."""
    reshape_sources: dict[ir.Value, ir.Value] = {}
    for node in traversal.iter_nodes(graph):
        source = node.inputs[0] if get_known_op_type(node) in RESHAPE_OPS else None
        if source is not None and is_fp32(source) and not is_stored_weight(source):
            reshape_sources[node.outputs[0]] = reshape_sources.get(source, source)
    return reshape_sources
