"""Time models interleaved until their ratio is stable, and for longer while it is undecided."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from burnish.passes import context

from ..recipe.spec import LatencySpec
from ..results.measurements import LatencyComparison, LatencyStatistics
from .machine_load import LoadMonitor

type Timer = Callable[[], float]

MIN_ROUNDS = 6
"""The fewest rounds whose extremes make a 95% interval for the median."""
MIN_NOISY_ROUNDS = 12
"""On a noisy machine, consecutive rounds are not independent, so fewer can all favour one model by chance."""
FIRST_CHECK_ROUND = 8
MAX_ROUNDS = 5000
MIN_SECONDS = 0.1
STABILITY_TOLERANCE = 0.02
"""The ratio is stable when its interval reaches no further than this to either side."""
SESSION_BIAS = 0.02
"""Two sessions of one model differ by about this much, because of their memory layout, however long they run."""
WARM_UP_SECONDS = 0.05

EXTENSION_FACTOR, EXTENSION_ROUNDS, MAX_EXTENSION_FACTOR = 5, 32, 30
"""An undecided benchmark runs for 5 times `seconds`, or if 32 rounds take longer, for up to 30 times."""
MAX_BLOCK_SEQUENCES = 3

_PERCENTILES = range(0, 101, 5)


def run_warmup(timer: Timer) -> None:
    """Run until caches and allocators have settled."""
    elapsed = 0.0
    for run in range(20):
        elapsed += timer()
        if run and elapsed > WARM_UP_SECONDS:
            return


def measure_interleaved(candidate: Timer, baseline: Timer, limits: LatencySpec) -> LatencyComparison:
    """Both timers must be warm."""
    times: tuple[list[float], list[float]] = [], []
    monitor, start, next_check_round = LoadMonitor(), time.perf_counter(), FIRST_CHECK_ROUND
    is_extended = False
    for round_count, order in enumerate(_generate_orders(), 1):
        for index in order:
            times[index].append((candidate, baseline)[index]())
        elapsed = time.perf_counter() - start
        if round_count < MIN_ROUNDS:
            continue
        factor = MAX_EXTENSION_FACTOR if round_count < EXTENSION_ROUNDS else EXTENSION_FACTOR
        if round_count >= MAX_ROUNDS or elapsed > factor * limits.seconds:
            break
        is_due = elapsed > limits.seconds and not is_extended
        if is_due or (round_count >= next_check_round and elapsed > MIN_SECONDS):
            next_check_round, is_extended = math.ceil(1.25 * round_count), is_extended or is_due
            low, _, high = _compute_median_interval(_compute_ratios(*times))
            if is_extended or high / low < (1 + STABILITY_TOLERANCE) ** 2:
                comparison = compare_timings(*times, monitor.measure_load())
                if limits.is_decided(comparison) and (round_count >= MIN_NOISY_ROUNDS or not comparison.is_noisy):
                    return comparison
    return compare_timings(*times, monitor.measure_load())


def _generate_orders() -> Iterator[tuple[int, int]]:
    """Each pair of rounds has both orders, which cancels drift, in a random sequence, which decorrelates load."""
    generator = random.Random(0)
    while True:
        yield from generator.sample([(0, 1), (1, 0)], 2)


def measure_in_blocks(
    candidate: Callable[[], Timer], baseline: Callable[[], Timer], limits: LatencySpec
) -> LatencyComparison:
    """For models too large to hold together: each is opened anew for its blocks, in the order A B B A."""
    candidate_times: list[float] = []
    baseline_times: list[float] = []
    monitor = LoadMonitor()
    for _ in range(MAX_BLOCK_SEQUENCES):
        for times, create_timer, block_count in (
            (candidate_times, candidate, 1),
            (baseline_times, baseline, 2),
            (candidate_times, candidate, 1),
        ):
            timer = create_timer()
            times.extend(timer() for _ in range(block_count * MIN_ROUNDS // 2))
            del timer
        comparison = compare_timings(candidate_times, baseline_times, monitor.measure_load())
        if limits.is_decided(comparison) or not limits.seconds:
            break
    return comparison


def measure_standalone(timer: Timer, seconds: float) -> LatencyComparison:
    times: list[float] = []
    monitor = LoadMonitor()
    while len(times) < MIN_ROUNDS or (sum(times) < min(seconds, 5 * MIN_SECONDS) and len(times) < MAX_ROUNDS // 10):
        times.append(timer())
    return LatencyComparison(summarize_timings(times), machine_load=monitor.measure_load())


def compare_timings(
    candidate_times: Sequence[float], baseline_times: Sequence[float], machine_load: float = 0.0
) -> LatencyComparison:
    """The interval of the median paired ratio is widened to contain each other estimate of the speedup."""
    ratios = _compute_ratios(candidate_times, baseline_times)
    timings = summarize_timings(candidate_times), summarize_timings(baseline_times)
    comparison = LatencyComparison(*timings, None, _compute_percentiles(ratios), machine_load)
    low, median, high = _compute_median_interval(ratios)
    # Interference only adds time, so on a noisy machine the fastest runs are the closest to an idle one.
    percentiles = [50, 5] if comparison.is_noisy else [50]
    others = _compute_ratios(*(np.percentile(each, percentiles).tolist() for each in (candidate_times, baseline_times)))
    low, high = min(low, *others) / (1 + SESSION_BIAS), max(high, *others) * (1 + SESSION_BIAS)
    return replace(comparison, speedup=context.Speedup(median, low, high))


def summarize_timings(seconds: Sequence[float]) -> LatencyStatistics:
    milliseconds = [value * 1000 for value in seconds]
    median, p90, p99 = np.percentile(milliseconds, [50, 90, 99]).tolist()
    return LatencyStatistics(median, p90, p99, len(seconds), _compute_percentiles(milliseconds))


def _compute_percentiles(values: Sequence[float]) -> tuple[float, ...]:
    return tuple(np.percentile(values, _PERCENTILES).round(5).tolist())


def _compute_ratios(candidate_times: Sequence[float], baseline_times: Sequence[float]) -> list[float]:
    return [
        baseline / max(candidate, 1e-9) for candidate, baseline in zip(candidate_times, baseline_times, strict=True)
    ]


def _compute_median_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The sign test's 95% interval, which assumes nothing of the distribution: ranks n/2 -+ 1.96 sqrt(n)/2."""
    ranked = sorted(values)
    tail_count = max(math.floor((len(ranked) - 1.96 * math.sqrt(len(ranked))) / 2 - 0.5), 0)
    return ranked[tail_count], statistics.median(ranked), ranked[-1 - tail_count]
