"""The interface through which a pass gets measurements from the engine."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from .errors import BurnishError

if TYPE_CHECKING:
    import onnx_ir as ir

    from .capabilities import SessionSettings, TargetCapabilities

Tensors = Mapping[str, Any]
"""Values by name: NumPy arrays, or lists of them for sequences."""

_MAX_DECIDED_CI_RATIO = 1.15


class InferenceError(BurnishError):
    """ONNX Runtime's CPU provider could not load or run a model."""


@dataclass(frozen=True)
class TrialResult:
    """A candidate's error relative to the recipe's accuracy limits, on a subset of the batches."""

    limit_ratio: float
    """The largest ratio of error to what a limit allows: above 1 fails. A new NaN, inf or shape makes it inf."""
    error: float
    """The mean relative error of the worst output, which varies smoothly where `limit_ratio` may jump."""
    violations: tuple[str, ...] = ()
    """A message for each missed limit."""
    worst_batches: tuple[int, ...] = ()
    """The evaluated batches, in descending order of limit ratio."""

    @property
    def passed(self) -> bool:
        return self.limit_ratio <= 1


@dataclass(frozen=True)
class Speedup:
    """How many times faster one model ran than another, with the 95% CI of that ratio."""

    ratio: float
    low: float
    high: float

    @property
    def is_faster(self) -> bool:
        return self.low > 1

    @property
    def is_slower(self) -> bool:
        return self.high < 1

    @property
    def is_significant(self) -> bool:
        return self.is_faster or self.is_slower

    def is_decided(self, threshold: float = 1) -> bool:
        """Whether the CI excludes `threshold`, or is so narrow that the ratio is practically equal to it."""
        return not self.low <= threshold <= self.high or self.high <= _MAX_DECIDED_CI_RATIO * self.low

    def __str__(self) -> str:
        suffix = "" if self.is_decided() else ", undecided"
        return f"{self.ratio:.2f}x (95% CI {self.low:.2f} to {self.high:.2f}{suffix})"


@dataclass(frozen=True)
class CompilationResult:
    """The output of a target's compiler."""

    files: tuple[Path, ...]
    summary: str
    counts: Mapping[str, int]
    """`partitions`, and `target_nodes` unless the compiler took every node."""
    cpu_nodes: tuple[str, ...] = ()
    failure: str | None = None


class PassEvaluator(Protocol):
    """The run's data and measurements. Batches are indexed from 0, and `batches=None` means all of them.

    Random operators draw the same numbers for the same batch and node name in every model given to it.
    """

    @property
    def batch_count(self) -> int: ...

    @property
    def coverage_batches(self) -> Sequence[int]:
        """Indices, from `batch_count` up, of feeds that Burnish derives to exercise what the data does not.

        They hold other sizes of the dynamic axes, a mixed batch and extreme inputs. Every method
        accepts them, and the verdict includes them. They are unlabelled, may be costly, and must not calibrate.
        """

    def count_samples(self, batches: Sequence[int]) -> int:
        """Return the number of samples in `batches`."""

    @property
    def has_generated_inputs(self) -> bool:
        """The inputs were generated, so real ones may reach other ranges."""

    @property
    def is_on_target(self) -> bool:
        """The target is present and in use. False under `--simulate`."""

    def get_feed(self, batch: int) -> Tensors:
        """The model's first feed for one batch."""

    def iter_feeds(self, batches: Iterable[int], *, prefill_only: bool = False) -> Iterator[Tensors]:
        """Yield each feed that this component of the fp32 source receives: a decoder's prefill and decode steps.

        With `prefill_only`, a decoder that can gets the prompt and its continuation as one prefill.
        """

    def generate_text_feeds(self, token_count: int) -> Iterator[Tensors]:
        """Yield prefill feeds with `token_count` tokens that the source samples itself. Only a text decoder has any."""

    def close_large_sessions(self) -> None:
        """Free the memory of large models' sessions, before the pass opens its own. They reopen when needed."""

    def collect_tensors(
        self, model: ir.Model, names: Sequence[str], batches: Sequence[int] | None = None, *, repeatable: bool = True
    ) -> Iterator[Tensors]:
        """For each feed of the component, the named values of the main graph, on the CPU without lossy optimizations.

        fp16 nodes are not simulated here. To see many values in little memory, add nodes that reduce them. Without
        `repeatable` it may be faster, and the last bits may differ from one job to the next.
        """

    def watch_abs_maxima(self, names: Collection[str]) -> Callable[[], Mapping[str, float] | None] | None:
        """Record the abs max of these main-graph values in each simulated fp16 candidate. None if that is unsupported.

        The returned function gives the maxima by name once the candidates have covered every batch, and else None.
        """

    def evaluate_candidate(self, model: ir.Model, batches: Sequence[int] | None = None) -> TrialResult:
        """Check `model` against the recipe's limits, as the verdict will. Scores are cached.

        Once some of the batches have shown that it fails, the others may be left out.
        """

    @property
    def simulates_fp16(self) -> bool:
        """Whether fp16 candidates are evaluated by simulation on the CPU, rather than on a device."""

    def evaluate_switched(self, model: ir.Model, switches: Tensors, batches: Sequence[int]) -> TrialResult:
        """As `evaluate_candidate`, for a graph that simulates its own rounding and has `switches` as extra inputs.

        One CPU session serves every call with the same `model` object, which must not be modified between calls.
        """

    def is_emulated(self, model: ir.Model) -> bool:
        """Whether `model` runs on a software driver or an emulator. Needs `is_on_target`."""

    def measure_speedup(self, model: ir.Model, over: ir.Model, settings: SessionSettings | None = None) -> Speedup:
        """Benchmark both interleaved. `settings` replace the run's for `model` alone. Needs `is_on_target`."""

    def profile_nodes(self, model: ir.Model, *, minimum: bool = False) -> Mapping[str, float]:
        """The mean or `minimum` time of each node on the target, by name. Needs `is_on_target`."""


class ReferenceSession(Protocol):
    def run(self, feed: Tensors) -> Tensors:
        """Return all outputs, in graph order. Raises `InferenceError`."""

    def close(self) -> None: ...


class Context(Protocol):
    """The services that the engine provides to a pass."""

    @property
    def target(self) -> TargetCapabilities: ...

    @property
    def settings(self) -> SessionSettings:
        """The session settings at this point of the run."""

    @property
    def axis_ranges(self) -> Mapping[str, tuple[int, int, int]]:
        """The (minimum, typical, maximum) size of each dynamic axis that `target.shapes` declares."""

    @property
    def other_component_bytes(self) -> tuple[int, int]:
        """The size of the bundle's other components: those that are final for this pass, and those still pending."""

    @property
    def bench(self) -> PassEvaluator | None:
        """None under `--no-eval`, when a pass works from structure alone."""

    def compute(self, model: ir.Model, feed: Tensors) -> Tensors:
        """Run a small model once on the CPU, with no optimization. Raises `InferenceError`."""

    def open_session(self, model: ir.Model, *, optimize: bool = False) -> ReferenceSession:
        """Load `model` on the CPU for many runs. `optimize` enables the optimizations that preserve its arithmetic."""

    def compile_model(self, model: ir.Model) -> CompilationResult:
        """Run the target's compiler."""

    def set_status(self, text: str) -> None:
        """Show `text` as the current progress status."""
