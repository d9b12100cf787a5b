"""Whether an exact pass kept its input's results, and how much of a difference is the model's own noise."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import capabilities, context, simulation

from ..metrics import functions
from ..metrics.plan import DEFAULT_RELATIVE_ERROR
from ..metrics.registry import METRICS
from ..metrics.scoring import convert_to_array
from ..metrics.spec import AccuracySpec
from ..results.measurements import EquivalenceResult
from ..results.records import Row
from ..targets.registry import Target
from .baseline import Baseline
from .batch_runner import BatchRunner
from .bundle_specs import BundleSpecFactory
from .coverage import CoverageEvaluator
from .output_store import OutputStore
from .rewrite_check import build_rewrite_check_model
from .session_pool import SessionPool, SessionSpec

EQUIVALENCE_TOLERANCE = 1e-5
NOISE_FLOOR_FACTOR = 3
REWRITTEN_TOLERANCE = 1e-4
"""For one rewritten tensor from identical inputs. A difference of nearly equal numbers can pass 1e-5 by rounding."""

_MAX_CONCLUSIVE_TOLERANCE = 1e-3
"""With a tolerance above this, agreement of the outputs no longer shows that a rewrite is right."""
_NOISE_FLOOR_BATCH_COUNT = 3
_MIN_PIXEL_LEVELS = 64
_MAX_CANCELLING_SIZE, _TYPICAL_SIZE_BATCH_COUNT = 64, 32
_NO_SIZES: Mapping[str, float] = {}


@dataclass
class EquivalenceChecker:
    limits: AccuracySpec
    target: Target
    pool: SessionPool
    runner: BatchRunner
    specs: BundleSpecFactory
    outputs: OutputStore
    baseline: Baseline
    coverage: CoverageEvaluator

    def check_pass(self, row: Row, before: ir.Model, after: ir.Model, settings: capabilities.SessionSettings) -> Row:
        """Return the `row` of an exact pass with the difference between its input `before` and its result `after`."""
        assert row.accuracy is not None
        is_cached = self.target.is_cpu and row.accuracy.witness.method == "run"
        result = self._compare_models(
            before, after, self.specs.get_accuracy_spec(after, settings) if is_cached else None
        )
        notes, failures = [], []
        if not result.passed:
            failures.append(
                f"an exact pass changed the results by {result.error:.2g}; the tolerance is {result.tolerance:.2g}"
            )
        if (
            row.accuracy.generation is None
            and result.noise_floor
            and result.noise_floor > (self.limits.relative_error or DEFAULT_RELATIVE_ERROR)
        ):
            notes.append(self.format_noise_note(result.noise_floor))
        if (error := result.rewritten_error) is not None:
            text = f"from identical inputs, the tensors that it rewrote differ by up to {error:.2g}"
            if error <= REWRITTEN_TOLERANCE:
                notes.append(f"The outputs are too noisy to prove the pass exact, but {text}.")
            else:
                failures.append(text)
        return replace(row, exactness=result, notes=(*row.notes, *notes), failures=(*row.failures, *failures))

    def measure_noise_floor(self, spec: SessionSpec, batches: Sequence[int]) -> float:
        """Return the error of `spec` against itself when each float input moves by one ulp."""
        return max((self._measure_perturbed_error(spec, index) for index in batches), default=0.0)

    def format_noise_note(self, floor: float) -> str:
        outputs, robust = self.baseline.get_outputs(0).values(), ("spectral_distance", "mask_iou", "kl_divergence")
        metric = next((name for name in robust if any(map(METRICS[name].is_applicable, outputs))), "custom")
        return (
            f"The model's noise floor is {floor:.2g}: its relative error against itself when its inputs move by one "
            f"ulp. A tighter elementwise limit cannot be verified. Give `accuracy` a `{metric}` limit instead."
        )

    def _compare_models(self, before: ir.Model, after: ir.Model, cached_spec: SessionSpec | None) -> EquivalenceResult:
        """`cached_spec` is a spec of `after` with cached outputs. Batches on which it agrees need no reference run."""
        reference, indices = self.specs.get_reference_spec(before), list(range(len(self.runner.dataset)))
        errors = dict.fromkeys(indices + self.coverage.get_indices(with_extremes=False), math.inf)
        self.outputs.record_outputs(reference, list(errors), "Equivalence check: input model")
        typical_sizes = self._measure_typical_sizes(reference, indices)

        def measure_error(spec: SessionSpec, index: int) -> float:
            return self._compute_distance(reference, index, self.outputs.get_outputs(spec, index), typical_sizes)

        if cached_spec:
            errors = {index: measure_error(cached_spec, index) for index in errors}
        if mismatched := [index for index, error in errors.items() if error > EQUIVALENCE_TOLERANCE]:
            spec = self.specs.get_reference_spec(after)
            if _list_unoptimized_components(spec) != _list_unoptimized_components(reference):
                # Graph optimization changes the summation order, so both models must run with it.
                reference, spec = map(self.specs.get_deterministic_spec, (before, after))
                self.outputs.record_outputs(reference, mismatched, "Equivalence check: input model")
            self.outputs.record_outputs(spec, mismatched, "Equivalence check: result")
            errors |= {index: measure_error(spec, index) for index in mismatched}
        error = float(np.max(list(errors.values())))
        if error <= EQUIVALENCE_TOLERANCE:
            return EquivalenceResult(error, EQUIVALENCE_TOLERANCE)
        worst = sorted(errors, key=lambda index: -errors[index])[:_NOISE_FLOOR_BATCH_COUNT]
        floor = self.measure_noise_floor(reference, worst)
        models = (spec.model for spec in reference.component_specs.values())
        if has_fp16 := any(map(simulation.has_16_bit_floats, models)):  # A rewrite may move the rounding points.
            spec = self.specs.get_simulation_spec(before, capabilities.SessionSettings())
            floor = max(floor, *(measure_error(spec, index) for index in worst))
        tolerance = max(EQUIVALENCE_TOLERANCE, NOISE_FLOOR_FACTOR * floor)
        is_inconclusive = tolerance > _MAX_CONCLUSIVE_TOLERANCE and not has_fp16
        rewrite_error = self._measure_rewrite_error(before, after, worst[0]) if is_inconclusive else None
        return EquivalenceResult(error, tolerance, floor, rewrite_error)

    def _measure_typical_sizes(self, reference: SessionSpec, indices: Sequence[int]) -> dict[str, float]:
        """Return the median magnitude of each float output that has so few elements that all may be near zero."""
        magnitudes = defaultdict(list)
        for index in indices[:: math.ceil(len(indices) / _TYPICAL_SIZE_BATCH_COUNT)]:
            for name, value in self.baseline.select_exact_outputs(self.outputs.get_outputs(reference, index)).items():
                if functions.is_float(value) and 0 < value.size <= _MAX_CANCELLING_SIZE and np.isfinite(value).all():
                    magnitudes[name].append(np.median(np.abs(value)))
            if not magnitudes:
                break
        return {name: float(np.median(values)) for name, values in magnitudes.items()}

    def _measure_perturbed_error(self, spec: SessionSpec, index: int) -> float:
        def perturb_feed(feed: context.Tensors) -> context.Tensors:
            return {name: _perturb_one_ulp(value, np.random.default_rng(index)) for name, value in feed.items()}

        calls = self.runner.get_timed_calls(spec, index)
        if not any(_is_continuous(value) for call in calls for value in call.feed.values()):
            return 0.0
        return self._compute_distance(spec, index, self.runner.run_batch(spec, index, perturb_feed))

    def _compute_distance(
        self,
        reference: SessionSpec,
        index: int,
        actual: Mapping[str, Any],
        typical_sizes: Mapping[str, float] = _NO_SIZES,
    ) -> float:
        expected, actual = map(self.baseline.select_exact_outputs, (self.outputs.get_outputs(reference, index), actual))
        return compute_output_distance(expected, actual, typical_sizes)

    def _measure_rewrite_error(self, before: ir.Model, after: ir.Model, index: int) -> float | None:
        if (model := build_rewrite_check_model(before, after)) is None:
            return None
        spec = self.specs.get_reference_spec(model)
        try:
            sums = self.pool.get_session(spec).run(self.runner.get_feed(spec, index)).values()
        except context.InferenceError:
            return None
        return max(math.sqrt(difference / size) if size else 0.0 for difference, size in sums if math.isfinite(size))


def _list_unoptimized_components(spec: SessionSpec) -> list[str]:
    return [name for name, component in spec.component_specs.items() if component.backend == "unoptimized"]


def compute_output_distance(
    reference: Mapping[str, Any], actual: Mapping[str, Any], typical_sizes: Mapping[str, float] = _NO_SIZES
) -> float:
    """Return the largest relative error of an output. For a non-float output, use its fraction of unequal elements.

    The error of an output in `typical_sizes` is relative to elements of at least that magnitude.
    """

    def compute_distance(name: str) -> float:
        first, second = convert_to_array(reference[name]), convert_to_array(actual[name])
        if first.shape != second.shape:
            return math.inf
        if not functions.is_float(first):
            return 1 - functions.compute_agreement(first, second)
        with np.errstate(all="ignore"):
            return functions.compute_relative_error(first, second, typical_sizes.get(name, 0) * math.sqrt(first.size))

    return max(map(compute_distance, reference))


def _is_continuous(value: Any) -> bool:
    """Whole numbers are often masks, indices or counts, which one ulp would change in meaning. Pixels are not."""
    if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
        return False
    return not np.array_equal(value, np.round(value)) or len(np.unique(value)) >= _MIN_PIXEL_LEVELS


def _perturb_one_ulp(value: Any, generator: np.random.Generator) -> Any:
    if not _is_continuous(value):
        return value
    direction = np.where(generator.random(value.shape) < 0.5, -np.inf, np.inf).astype(value.dtype)
    return np.where((value == 0) | ~np.isfinite(value), value, np.nextafter(value, direction))
