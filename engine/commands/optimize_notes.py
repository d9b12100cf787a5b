"""The notes of `burnish optimize`: what the chosen pipeline gains, and what each better one would need."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from ..rendering import formatting
from ..results.measurements import LimitCheck
from ..results.records import PipelineTrial

OptimizationGoal = Literal["speed", "size"]


def suggest_limit_overrides(missed: tuple[LimitCheck, ...]) -> tuple[str, ...]:
    """Return the `--set` overrides that would pass the `missed` checks. None can for a NaN or a changed shape."""
    if any(not math.isfinite(check.value) or check.metric in ("new_non_finite", "changed_shapes") for check in missed):
        return ()
    tightest = {check.metric: check for check in sorted(missed, key=lambda check: check.strain)}
    return tuple(
        f"accuracy.{_get_limit_key(check)}={_round_to_passing_limit(check):.10g}" for check in tightest.values()
    )


def _get_limit_key(check: LimitCheck) -> str:
    if check.metric.startswith("custom:"):
        return "custom.max" if check.value > check.limit else "custom.min"
    return {"detections": "detections.min", "map_drop": "detections.map_drop"}.get(check.metric, check.metric)


def _round_to_passing_limit(check: LimitCheck) -> float:
    """Two digits of the value, or of its distance from 1, on the side that lets it pass."""
    is_upper_limit = check.value > check.limit
    size = abs(1 - check.value if not is_upper_limit and 0 < check.value < 1 else check.value)
    unit: float = 10 ** (math.floor(math.log10(size)) - 1) if size else 1
    return (math.ceil if is_upper_limit else math.floor)(check.value / unit) * unit


def generate_search_notes(
    trials: Sequence[PipelineTrial], aim: OptimizationGoal, *, has_timed_out: bool, is_timed: bool
) -> Iterator[str]:
    """Yield why the choice may not be the best, and the limits that each better candidate would need."""
    chosen = next(trial for trial in trials if trial.chosen)
    undecided = [trial for trial in trials if aim == "speed" and not trial.chosen and may_be_faster(trial, chosen)]
    if has_timed_out:
        yield "The search timed out, so there may be a better model. Raise --time-limit."
    elif aim == "speed" and not is_timed:
        yield "--simulate times nothing, so this is the target's default pipeline, as far as the limits allow."
    elif chosen is trials[0] and not undecided:
        yield f"Nothing within the limits is measurably {'faster' if aim == 'speed' else 'smaller'} than the source."
    for trial in undecided:
        yield (
            f"{trial.name} meets the limits and may be faster, but its speedup is {trial.speedup}. "
            "This result is not cached: run it again on an idle machine, or raise `latency.seconds`."
        )
    for trial in trials:
        if aim == "size" and trial.size_bytes < chosen.size_bytes:
            benefit = formatting.format_size(trial.size_bytes)
        elif aim == "speed" and trial.speedup and trial.speedup.low > get_speedup_ratio(chosen):
            benefit = f"{trial.speedup.ratio:.2f} times the source's speed"
        else:
            continue
        if trial.needs:
            yield f"{trial.name} would give {benefit}, with {' '.join(f'--set {each}' for each in trial.needs)}"


def may_be_faster(trial: PipelineTrial, best: PipelineTrial) -> bool:
    """Return whether `trial` is within the limits, with an undecided timing whose CI reaches above `best`."""
    if not trial.within_limits or trial.speedup is None:
        return False
    return not trial.speedup.is_decided() and trial.speedup.high > get_speedup_ratio(best)


def get_speedup_ratio(trial: PipelineTrial) -> float:
    return trial.speedup.ratio if trial.speedup else 1
