"""Check a measured row against the recipe's accuracy and latency limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from burnish.passes import capabilities, context

from ..recipe.spec import Recipe
from ..results.measurements import Accuracy, LimitCheck
from ..results.records import Row
from .baseline import Baseline
from .diagnostics import Diagnostics
from .equivalence import EQUIVALENCE_TOLERANCE, NOISE_FLOOR_FACTOR, EquivalenceChecker

_NOISE_SENSITIVE_METRICS = ("relative_error", "max_abs_error", "cosine", "psnr")


@dataclass
class LimitChecker:
    recipe: Recipe
    unscaled_inputs: Sequence[str]
    baseline: Baseline
    equivalence: EquivalenceChecker
    diagnostics: Diagnostics

    def check_result(
        self,
        row: Row,
        model: ir.Model,
        settings: capabilities.SessionSettings,
        *,
        lossy: bool,
        has_failed: bool = False,
    ) -> Row:
        """Check the accuracy limits, locate the cause of a miss, check the latency limits, and profile if asked.

        This is the last step of `run`, `compare` and `optimize`. With `has_failed`, no further limit is checked.
        """
        if row.accuracy is None:
            return row
        has_missed = bool(row.accuracy.failed_checks)
        if row.kind != "lossy":  # A lossy row was checked as soon as its pass ran.
            failure_count = len(row.failures)
            row = row if has_failed else self.check_accuracy(row, lossy=lossy)
            has_missed &= len(row.failures) > failure_count
        if has_missed:
            row = self.diagnostics.attach_failure_cause(row, model, settings)
        if not has_failed:
            row = _check_simulated_kernels(row, self.recipe.target.target.name)
            row = self.recipe.placement.check_row(row, self.recipe.target.target)
        if not has_failed and self.recipe.latency.has_limits:
            row = _check_latency(row, self.recipe)
        return (
            self.diagnostics.attach_profile(row, model, settings)
            if self.recipe.profile and row.kind != "source"
            else row
        )

    def check_accuracy(self, row: Row, *, lossy: bool) -> Row:
        """Add a failure to `row` for each missed limit. Unless `lossy`, a limit below the noise floor is waived."""
        assert row.accuracy is not None
        missed = row.accuracy.failed_checks
        if not missed:
            needs_evidence = row.kind == "lossy" or (row.kind == "candidate" and not _is_equivalent(row.accuracy))
            return _check_evidence(row, self.unscaled_inputs) if needs_evidence else row
        notes, noise_limited = self._find_noise_limited_checks(row.accuracy)
        waived = () if lossy else noise_limited
        unchecked = [
            f"{check.text.rstrip('.')}. The limit is below the noise floor" for check in waived if check.stated
        ]
        return replace(
            row,
            failures=(*row.failures, *(check.text for check in missed if check not in waived)),
            unchecked=(*row.unchecked, *unchecked),
            notes=tuple(dict.fromkeys((*row.notes, *notes))),
        )

    def _find_noise_limited_checks(self, accuracy: Accuracy) -> tuple[list[str], list[LimitCheck]]:
        """Return a note and the missed checks for which the source itself is too ill-conditioned."""
        noisy = [check for check in accuracy.failed_checks if check.metric in _NOISE_SENSITIVE_METRICS]
        if not noisy or self.baseline.is_stored:
            return [], []
        batches = list(dict.fromkeys(sample.batch for sample in accuracy.worst))[:2]
        floor = self.equivalence.measure_noise_floor(self.baseline.spec, batches)
        errors = {output.name: output.metrics.get("relative_error") for output in accuracy.outputs}
        limited = [
            check for check in noisy if (error := errors[check.output]) and error.worst <= NOISE_FLOOR_FACTOR * floor
        ]
        is_over_limit = any(check.metric == "relative_error" and floor > check.limit for check in noisy)
        return [self.equivalence.format_noise_note(floor)] if limited or is_over_limit else [], limited


def _check_simulated_kernels(row: Row, target_name: str) -> Row:
    if row.accuracy is None or not (kernels := row.accuracy.witness.unmodelled_kernels):
        return row
    reason = (
        f"the simulation has no error model for {target_name}'s fp16 {', '.join(kernels)}. "
        "Run without --simulate, on the device or its emulator"
    )
    return replace(row, unchecked=(*row.unchecked, reason))


def _check_latency(row: Row, recipe: Recipe) -> Row:
    limits, target = recipe.latency, recipe.target
    provider = target.target.name
    if row.latency is None:
        return replace(row, unchecked=(*row.unchecked, f"the latency limit needs a run on {provider}"))
    comparison = row.latency.get_comparison(target.settings.io_binding)
    failures, unchecked = [], []
    if limits.max_ms is not None and (median := comparison.timing.median_ms) > limits.max_ms:
        text = f"the median latency on {provider} is {median:.3g} ms; latency.max_ms is {limits.max_ms:g}"
        if limits.may_miss_from_noise(comparison):
            unchecked.append(f"{text}, but {comparison.noise_text}. Run again on an idle machine")
        else:
            failures.append(text)
    if (limit := limits.min_speedup) is not None:
        speedup = context.Speedup(1, 1, 1) if row.kind == "source" else comparison.speedup
        if speedup is None:
            unchecked.append(f"min_speedup needs the source's latency on {provider}, which could not be measured")
        elif not speedup.is_decided(limit):
            unchecked.append(
                f"the speedup on {provider} is {speedup}, too wide to settle latency.min_speedup of {limit:g}. "
                "Run again on an idle machine, or raise latency.seconds"
            )
        elif (speedup.ratio if speedup.is_significant else 1) < limit:
            measured = comparison.speedup_text or "1x"
            failures.append(f"the speedup on {provider} is {measured}; latency.min_speedup is {limit:g}")
    if not failures and not unchecked:
        return replace(row, notes=(*row.notes, f"The latency limits are met on {provider}."))
    return replace(row, failures=(*row.failures, *failures), unchecked=(*row.unchecked, *unchecked))


def _is_equivalent(accuracy: Accuracy) -> bool:
    """Whether a model is within the tolerance of an exact pass, which does not depend on the input scale."""
    error = accuracy.relative_error
    is_decided = accuracy.witness.method == "run" and not any(check.undecided for check in accuracy.checks)
    return is_decided and error is not None and error.worst <= EQUIVALENCE_TOLERANCE


def _check_evidence(row: Row, unscaled_inputs: Sequence[str]) -> Row:
    """Add the limits that the holdout misses to `row.failures`, and the undecided ones to `row.unchecked`."""
    assert row.accuracy is not None
    accuracy = row.unseen or row.accuracy
    prefix = f"Holdout ({accuracy.samples:,} samples): " if row.unseen else ""
    # An output without values verifies nothing, which is harmless only if its nodes were left at full precision.
    is_protected = any((record.kind, record.status) == ("empty_output", "full_precision") for record in row.coverage)
    always_empty = {check.output for check in row.accuracy.checks if check.vacuous and is_protected}
    unchecked = [
        prefix + check.text for check in accuracy.checks if check.undecided and check.output not in always_empty
    ]
    if unscaled_inputs:
        name = unscaled_inputs[0]
        unchecked.append(
            f"the scale of the float input {name!r} is unknown, so generated values cannot verify a lossy change. "
            f"Give real samples with --data, or state its range under data.generate: {{{name}: {{range: [MIN, MAX]}}}}"
        )
    return replace(
        row,
        failures=(*row.failures, *(prefix + check.text for check in accuracy.failed_checks)),
        unchecked=(*row.unchecked, *unchecked),
    )
