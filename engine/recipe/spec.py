"""A recipe, read and checked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from burnish.passes import base

from ..data.spec import DataSpec
from ..metrics.spec import AccuracySpec
from ..models.export.spec import ExportSpec
from ..support.model_uri import Location
from ..targets.placement_limits import PlacementSpec
from ..targets.spec import TargetSpec

if TYPE_CHECKING:
    from ..results.measurements import Latency, LatencyComparison


@dataclass(frozen=True, kw_only=True)
class LatencySpec:
    """Limits on latency, and how long to spend measuring it."""

    min_speedup: float | None = field(
        default=None, metadata=base.doc("The minimum speedup over the source model on the target.", exclusiveMinimum=0)
    )
    max_ms: float | None = field(default=None, metadata=base.doc("The maximum median latency.", exclusiveMinimum=0))
    seconds: float = field(
        default=1.0, metadata=base.doc("The benchmark time per pair of models, unless it is undecided.", minimum=0)
    )

    @property
    def has_limits(self) -> bool:
        return self.min_speedup is not None or self.max_ms is not None

    def is_decided(self, comparison: LatencyComparison) -> bool:
        """Whether `comparison` settles which model is faster, and each limit."""
        speedup = comparison.speedup
        is_speedup_decided = speedup is None or (speedup.is_decided() and speedup.is_decided(self.min_speedup or 1))
        return is_speedup_decided and not self.may_miss_from_noise(comparison)

    def may_miss_from_noise(self, comparison: LatencyComparison) -> bool:
        """Whether the median exceeds `max_ms` on a noisy machine, and might not on an idle one."""
        if self.max_ms is None or not comparison.is_noisy:
            return False
        timing = comparison.timing
        return timing.percentiles_ms[0] * max(1 - comparison.machine_load, 0.1) <= self.max_ms < timing.median_ms

    def is_reusable(self, latency: Latency | None) -> bool:
        """Whether a later run may report `latency` without measuring it again."""
        return latency is None or all(self.is_decided(each) for each in (latency.host, latency.on_device) if each)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """A Burnish recipe: one model, the passes to run on it, and the limits that the result must meet."""

    model: Location = field(
        metadata=base.doc(
            "An ONNX file or directory, a checkpoint, `file.py:function`, or `hf://org/repo[/file.onnx]`."
        )
    )
    task: Literal["forward", "generation", "encoder_decoder", "streaming"] | None = field(
        default=None, metadata=base.doc("How the model is run. By default it is inferred from the model.")
    )
    state: Mapping[str, str] = field(
        default_factory=dict,
        metadata=base.doc("For `task: streaming`, each state input with the output that updates it."),
    )
    chunk_size: int | None = field(
        default=None, metadata=base.doc("For `task: streaming`, the audio samples in each step.", minimum=1)
    )
    max_new_tokens: int | None = field(
        default=None, metadata=base.doc("The most tokens to generate: 32, or 128 for an encoder-decoder.", minimum=2)
    )
    export: ExportSpec = field(default_factory=ExportSpec, metadata=base.doc("How a PyTorch model is exported."))
    target: TargetSpec = field(
        default_factory=lambda: TargetSpec(provider="cpu"), metadata=base.doc("The execution provider to prepare for.")
    )
    data: DataSpec = field(default_factory=DataSpec, metadata=base.doc("The inputs. By default they are generated."))
    passes: tuple[base.Pass, ...] = field(metadata=base.doc("Each a name, or a name with options, in order."))
    accuracy: AccuracySpec = field(default_factory=AccuracySpec, metadata=base.doc("Limits against the fp32 baseline."))
    latency: LatencySpec = field(default_factory=LatencySpec, metadata=base.doc("Limits on latency."))
    placement: PlacementSpec = field(default_factory=PlacementSpec, metadata=base.doc("Limits on CPU fallback."))
    output: Path = field(default=Path("out"), metadata=base.doc("The output directory. Default: `out/<name>`."))
    layout: Literal["transformers.js", "onnxruntime-genai"] | None = field(
        default=None, metadata=base.doc("The library whose file names the output has. By default the source's.")
    )
    name: str = field(default="recipe", metadata=base.doc("The run's name. The default is that of the recipe's file."))
    simulate: bool = field(default=False, metadata=base.doc("Prepare for the target without running on it."))
    evaluate: bool = field(default=True, metadata=base.doc("False only transforms, from structure alone."))
    save_outputs: bool = field(default=False, metadata=base.doc("Also write the inputs and both models' outputs."))
    profile: bool = field(default=False, metadata=base.doc("Also time each node, before and after."))
    report_images: bool = field(default=False, metadata=base.doc("Embed the worst images in `report.html`."))
    notes: tuple[str, ...] = field(default=(), metadata=base.doc("Sentences to show in the report."))


def iter_option_paths(section: object) -> Iterator[Path]:
    """Each path among the options of a section or pass, at any depth."""
    if isinstance(section, Path):
        yield section
    elif is_dataclass(section):
        yield from iter_option_paths(vars(section))
    elif isinstance(section, Mapping | tuple | list):
        for entry in section.values() if isinstance(section, Mapping) else section:
            yield from iter_option_paths(entry)
