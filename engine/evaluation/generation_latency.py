"""Time the first token and a decode step of a model that generates tokens."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..results.measurements import GenerationLatency, LatencyComparison
from ..tasks.base import Call, Phase
from ..tasks.decoder_interface import Role
from ..tasks.generation import GenerationTask
from . import latency

_DECODE_RUN_COUNT = 3
"""The first decode step after a prefill finds the processor's caches cold, unlike the steps that follow it."""


@dataclass
class GenerationTimer:
    """Each call times the encoder, the prefill and a decode step, and returns the time for `token_count` tokens."""

    token_count: int
    first_token_seconds: list[float] = field(default_factory=list)
    decode_seconds: list[float] = field(default_factory=list)

    def combine_timers(self, timers: Mapping[Phase, latency.Timer]) -> latency.Timer:
        """`timers` must be warm."""

        def time_generation() -> float:
            self.first_token_seconds.append(sum(timer() for phase, timer in timers.items() if phase != "decode"))
            self.decode_seconds.append(statistics.median(timers["decode"]() for _ in range(_DECODE_RUN_COUNT)))
            return self.first_token_seconds[-1] + (self.token_count - 1) * self.decode_seconds[-1]

        return time_generation


def summarize_generation_latency(
    task: GenerationTask, calls: Sequence[Call], timer: GenerationTimer, baseline: GenerationTimer
) -> GenerationLatency:
    """`baseline` is empty if the model was timed alone."""
    feed = next(call.feed for call in calls if call.phase == "prefill")
    batch_size, prompt_length = feed[task.decoder.prefill.find_input(Role.TOKENS) or ""].shape
    return GenerationLatency(
        batch_size=batch_size,
        prompt_tokens=prompt_length,
        new_tokens=timer.token_count,
        context_tokens=prompt_length + timer.token_count // 2,
        first_token=_compare_timings(timer.first_token_seconds, baseline.first_token_seconds),
        decode_step=_compare_timings(timer.decode_seconds, baseline.decode_seconds),
    )


def _compare_timings(seconds: Sequence[float], baseline_seconds: Sequence[float]) -> LatencyComparison:
    if baseline_seconds:
        return latency.compare_timings(seconds, baseline_seconds)
    return LatencyComparison(latency.summarize_timings(seconds))
