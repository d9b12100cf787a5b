"""Select the kinds of fusion with which the whole model is right and not slower on the target."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ..base import BurnishError, Finding
from ..context import Context, PassEvaluator

_MIN_SPEEDUP = 0.98
"""Two sessions of one model differ by about 2%. A lower, decided median counts as slower even if not significant."""


@dataclass(frozen=True)
class _Verdict:
    text: str
    rejection_code: str = ""


def select_kinds(
    source: ir.Model,
    names: Sequence[str],
    build_model: Callable[[tuple[str, ...]], ir.Model],
    context: Context,
    bench: PassEvaluator,
) -> tuple[tuple[str, ...], list[Finding]]:
    """Return those of the kinds `names` to keep, with a finding for each measurement.

    All kinds are tried together first. Only if that fails is each tried on top of those kept so far. Both sides of a
    comparison run with the runtime's own optimizations.
    """

    def evaluate_model(kinds: tuple[str, ...], baseline: ir.Model) -> _Verdict:
        context.set_status(f"Benchmarking fusions: {', '.join(kinds)}")
        model, target = build_model(kinds), context.target
        try:
            # The engine proves equivalence on the CPU. Another provider's fused kernel may be faulty.
            trial = None if target.is_cpu else bench.evaluate_candidate(model, batches)
            if trial and not trial.passed and bench.evaluate_candidate(source, batches).passed:
                return _Verdict(
                    f"the results on {target.name} were wrong: {'; '.join(trial.violations[:1])}", "wrong_kernel"
                )
            if bench.is_emulated(model):
                return _Verdict(f"the model ran on an emulated {target.name} device, whose latency decides nothing")
            speedup = bench.measure_speedup(model, baseline)
        except BurnishError as error:
            return _Verdict(f"the model could not run on {target.name}: {error}", "cannot_run")
        text = f"the whole model ran at {speedup} on {target.name}"
        return _Verdict(text, "slower" if speedup.is_decided() and speedup.ratio < _MIN_SPEEDUP else "")

    batches = [] if context.target.is_cpu else [0, *bench.coverage_batches]
    combined = evaluate_model(tuple(names), source)
    if not combined.rejection_code:
        return tuple(names), [Finding(f"With all fusions, {combined.text}", code="benchmarked")]
    kept: tuple[str, ...] = ()
    findings = []
    for name in names:
        is_repeated = len(kept) + 1 == len(names)
        verdict = combined if is_repeated else evaluate_model((*kept, name), build_model(kept) if kept else source)
        if verdict.rejection_code:
            findings.append(Finding(f"{name} is not fused: with it {verdict.text}", code=verdict.rejection_code))
        else:
            kept = (*kept, name)
            findings.append(Finding(f"With {name} added, {verdict.text}", code="benchmarked"))
    return kept, findings
