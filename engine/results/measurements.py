"""Accuracy and latency records. Their field names are keys of `report.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from burnish.passes import context

from .generation import GenerationAccuracy
from .placement import format_provider_name

ExecutionMethod = Literal["run", "simulated", "partly_simulated"]

_MAX_IDLE_LOAD, _MAX_IDLE_QUARTILE_RATIO = 0.25, 1.25


@dataclass(frozen=True)
class MetricSummary:
    """One metric over the samples. `worst` is the lowest value where higher is better."""

    worst: float
    p99: float
    mean: float


@dataclass(frozen=True)
class OutputAccuracy:
    name: str
    metrics: Mapping[str, MetricSummary]
    new_non_finite: int = 0
    """Samples with a NaN or inf where the baseline has none."""
    changed_shapes: int = 0


@dataclass(frozen=True)
class LabelAccuracy:
    """Top-1 and top-5 against the labels, as fractions."""

    output: str
    top1: float
    baseline_top1: float
    lost: int
    """Samples that only the baseline gets right."""
    gained: int
    change_low: float
    """With `change_high`, the paired 95% interval of `top1 - baseline_top1`."""
    change_high: float
    top5: float | None = None
    baseline_top5: float | None = None


@dataclass(frozen=True)
class LimitCheck:
    """The result of checking one metric of one output against its limit."""

    output: str
    metric: str
    over: str
    value: float
    limit: float
    strain: float
    """The limit ratio: the error as a multiple of the error that `limit` allows."""
    passed: bool
    stated: bool
    """True if the recipe sets this limit, and False for a default."""
    text: str
    undecided: bool = False
    """The samples can neither confirm nor refute the limit, and `text` gives the next step. `passed` is then true."""
    vacuous: bool = False
    """It is undecided because the baseline's output was empty, NaN or inf in every sample."""


@dataclass(frozen=True)
class WorstSample:
    name: str
    batch: int
    error: float
    """The relative error of its worst output, or the fraction of unequal elements in an integer one."""
    picture: str | None = None
    label: int | None = None
    baseline_class: int | None = None
    candidate_class: int | None = None


@dataclass(frozen=True)
class ExecutionInfo:
    """The provider and method that produced a model's outputs."""

    provider: str
    method: ExecutionMethod = "run"
    assumptions: str | None = None
    float_format: str = "fp16"
    """The format that was simulated."""
    unmodelled_kernels: tuple[str, ...] = ()
    """The target's kernels whose error the simulation omits. Any entry for the result makes the run `incomplete`."""

    def __str__(self) -> str:
        provider = format_provider_name(self.provider)
        return {
            "run": provider,
            "simulated": f"{self.float_format} simulated on {provider}",
            "partly_simulated": f"{provider}, with fp16 simulated where nodes fell back",
        }[self.method]


@dataclass(frozen=True)
class Accuracy:
    """A model's outputs against those of the source in fp32 on the CPU."""

    witness: ExecutionInfo
    samples: int
    outputs: tuple[OutputAccuracy, ...]
    checks: tuple[LimitCheck, ...]
    labels: LabelAccuracy | None = None
    worst: tuple[WorstSample, ...] = ()
    generation: GenerationAccuracy | None = None

    @property
    def failed_checks(self) -> tuple[LimitCheck, ...]:
        return tuple(check for check in self.checks if not check.passed)

    @property
    def relative_error(self) -> MetricSummary | None:
        """The summary of the output with the largest relative error."""
        summaries = [output.metrics["relative_error"] for output in self.outputs if "relative_error" in output.metrics]
        return max(summaries, key=lambda summary: summary.worst, default=None)


@dataclass(frozen=True)
class EquivalenceResult:
    """An exact pass's result against its own input, on the CPU."""

    error: float
    tolerance: float
    noise_floor: float | None = None
    """The error that perturbing the inputs by one ulp causes. Measured only if `error` is above 1e-5."""
    rewritten_error: float | None = None
    """The worst error of the rewritten tensors from the same inputs, where the noise floor hides the outputs'."""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


@dataclass(frozen=True)
class LatencyStatistics:
    median_ms: float
    p90_ms: float
    p99_ms: float
    runs: int
    percentiles_ms: tuple[float, ...] = field(default=(), repr=False)
    """Every fifth percentile from 0 to 100, for drawing the distribution."""

    @property
    def is_dispersed(self) -> bool:
        quartiles = self.percentiles_ms[5:16:10]
        return bool(quartiles) and quartiles[1] > _MAX_IDLE_QUARTILE_RATIO * quartiles[0]


@dataclass(frozen=True)
class LatencyComparison:
    """An interleaved benchmark against the source model. The source's own row has no `baseline`."""

    timing: LatencyStatistics
    baseline: LatencyStatistics | None = None
    speedup: context.Speedup | None = None
    ratio_percentiles: tuple[float, ...] = field(default=(), repr=False)
    """Every fifth percentile from 0 to 100 of the rounds' paired speedups."""
    machine_load: float = 0.0
    """The fraction of the usable cores that other processes occupied during the benchmark."""

    def select_baseline(self) -> LatencyComparison:
        return LatencyComparison(self.baseline or self.timing, machine_load=self.machine_load)

    @property
    def is_noisy(self) -> bool:
        return self.noise_text is not None

    @property
    def noise_text(self) -> str | None:
        """Why the times may differ from those on an idle machine."""
        if self.machine_load > _MAX_IDLE_LOAD:
            return f"other processes used {self.machine_load:.0%} of the cores"
        if any(timing.is_dispersed for timing in (self.timing, self.baseline) if timing):
            return f"the quartiles of one model's run times are over {_MAX_IDLE_QUARTILE_RATIO - 1:.0%} apart"
        return None

    @property
    def speedup_text(self) -> str:
        if self.speedup is None:
            return ""
        if self.speedup.is_significant:
            return str(self.speedup)
        finding = "no measurable change" if self.speedup.is_decided() else "undecided"
        return f"{finding} ({self.speedup.low:.2f} to {self.speedup.high:.2f})"


@dataclass(frozen=True, kw_only=True)
class GenerationLatency:
    batch_size: int
    prompt_tokens: int
    new_tokens: int
    context_tokens: int
    """The length of the sequence at the timed decode step."""
    first_token: LatencyComparison
    """The encoder, if there is one, and the prefill."""
    decode_step: LatencyComparison

    @property
    def tokens_per_second(self) -> float:
        return 1000 * self.batch_size / self.decode_step.timing.median_ms

    def select_baseline(self) -> GenerationLatency:
        first_token, decode_step = self.first_token.select_baseline(), self.decode_step.select_baseline()
        return replace(self, first_token=first_token, decode_step=decode_step)


@dataclass(frozen=True)
class Latency:
    """For a task that generates, `host` and `on_device` are the first token plus the decode steps of the others."""

    provider: str
    inputs: str
    """The shapes that were timed."""
    load_ms: float
    first_run_ms: float
    host: LatencyComparison
    """Includes the copies to and from host memory."""
    on_device: LatencyComparison | None = None
    """With IO binding, so that tensors stay on the device."""
    measured_at: str = ""
    generation: GenerationLatency | None = None
    generation_on_device: GenerationLatency | None = None

    def select_baseline(self) -> Latency:
        """Return the source's side of each comparison."""
        return replace(
            self,
            host=self.host.select_baseline(),
            on_device=self.on_device and self.on_device.select_baseline(),
            generation=self.generation and self.generation.select_baseline(),
            generation_on_device=self.generation_on_device and self.generation_on_device.select_baseline(),
        )

    def get_comparison(self, io_binding: bool) -> LatencyComparison:
        """Return the benchmark that an application with or without IO binding would see."""
        return self.on_device if io_binding and self.on_device else self.host
