"""Divide the data between calibration, tuning and the holdout, and run the two analyses of the layers on it."""

import statistics
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from ..context import Context, InferenceError, PassEvaluator, Tensors
from ..precision.search import BatchSplit, split_batches
from .calibration import calibrate_weights
from .candidates import CandidateBuilder
from .feeds import FeedSelector
from .rounding import QuantizedWeight
from .scheme import WeightOnlyScheme
from .sensitivity import compute_probe_row_count, measure_sensitivities
from .traces import Trace, create_traces
from .weights import Weight

_TUNING_STRIDE = 4
"""GPTQ's error is lower on its own calibration data, so one batch in this many is kept for the search."""
_DEFAULT_DATA_ROWS, _DEFAULT_SAMPLED_ROWS = 8192, 4096
"""A sampled token costs twice as much, because it goes through the model once more."""
_SAMPLED_PROBE_COUNT = 2
_DATA_FREE_NOTE = (
    "GPTQ, which about halves the error, needs an evaluated run with real inputs. Give samples with --data, "
    "or set `task: generation` for a decoder, which then samples its own."
)


class LayerAnalyzer:
    def __init__(self, model: ir.Model, weights: Sequence[Weight], scheme: WeightOnlyScheme, context: Context) -> None:
        self._model, self._weights, self._scheme, self._context = model, weights, scheme, context
        self._selector = FeedSelector(model, statistics.median_low(weight.channel_count for weight in weights))
        self.split = split_batches(context.bench.batch_count if context.bench else 0)
        """After calibration, its tuning batches exclude the calibration batches if any others remain."""
        self.is_calibrated_on_data = False
        self._sampled_probes: list[Tensors] = []
        self.counts: dict[str, int] = {}
        self.notes: list[str] = []

    def calibrate_weights(self, weights: Sequence[Weight], row_count: int | None) -> dict[Weight, QuantizedWeight]:
        evaluator, tuning, used_batches = self._context.bench, self.split.tuning, set[int]()
        if not weights or row_count == 0:
            return {}
        feeds: list[Tensors] = []
        if evaluator is not None and not evaluator.has_generated_inputs:
            reserved = tuning[:0:-_TUNING_STRIDE]
            batches = (batch for batch in tuning if batch not in reserved)
            feeds = self._selector.take_feeds(self._iter_feeds(batches, used_batches), row_count or _DEFAULT_DATA_ROWS)
            unused = tuple(batch for batch in tuning if batch not in used_batches)
            self.split, self.is_calibrated_on_data = BatchSplit(unused or tuning, self.split.holdout), True
        missing_row_count = (row_count or _DEFAULT_SAMPLED_ROWS) - sum(map(self._selector.count_rows, feeds))
        if evaluator is not None and missing_row_count > 0:
            feeds += self._sample_text(evaluator, missing_row_count)
        if not feeds:
            self.notes.append(_DATA_FREE_NOTE)
            return {}
        calibrated = calibrate_weights(weights, self._create_traces(feeds), self._scheme, self._context)
        self.counts["calibration_tokens"] = sum(map(self._selector.count_rows, feeds))
        self.counts["weights_rounded_with_GPTQ"] = len(calibrated)
        self.counts["weights_with_scaled_channels"] = sum(
            each.channel_scales is not None for each in calibrated.values()
        )
        return calibrated

    def measure_sensitivities(self, candidates: CandidateBuilder) -> dict[Weight, float]:
        quantized = {weight: candidates.get_quantized_weight(weight, 4) for weight in self._weights}
        row_count, selector = compute_probe_row_count(self._weights), self._selector
        feeds = self._sampled_probes or selector.take_feeds(self._iter_feeds(self.split.tuning, set()), 8 * row_count)

        def measure_on_feeds(candidate_feeds: Iterable[Tensors]) -> dict[Weight, float]:
            probes = selector.take_feeds(candidate_feeds, row_count)
            probe_row_count = sum(map(selector.count_rows, probes))
            return measure_sensitivities(quantized, self._create_traces(probes), probe_row_count, self._context)

        try:
            return measure_on_feeds(selector.iter_cropped_feeds(feeds))
        except InferenceError:  # The graph fixes a size that its inputs declare as dynamic.
            return measure_on_feeds(feeds)

    def _sample_text(self, evaluator: PassEvaluator, row_count: int) -> list[Tensors]:
        """Return a decoder's own text. Without data, the last few rows are kept for measuring sensitivity."""
        feeds = list(evaluator.generate_text_feeds(row_count))
        if evaluator.has_generated_inputs and len(feeds) > 4 * _SAMPLED_PROBE_COUNT:
            feeds, self._sampled_probes = feeds[:-_SAMPLED_PROBE_COUNT], feeds[-_SAMPLED_PROBE_COUNT:]
        if feeds:
            sampled_count = sum(map(self._selector.count_rows, feeds))
            self.notes.append(f"GPTQ calibrated on {sampled_count:,} tokens that the source model sampled itself.")
        return feeds

    def _iter_feeds(self, batches: Iterable[int], used_batches: set[int]) -> Iterator[Tensors]:
        assert self._context.bench is not None
        for batch in batches:
            used_batches.add(batch)
            yield from self._context.bench.iter_feeds([batch], prefill_only=True)

    def _create_traces(self, feeds: Sequence[Tensors]) -> list[Trace]:
        if self._context.bench is not None:
            self._context.bench.close_large_sessions()
        node_names = {node.name for weight in self._weights for node in weight.consumers}
        return create_traces(self._model, feeds, node_names, self._context)
