"""The `accuracy` section of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from burnish.passes import base

from .detection_spec import DetectionSpec

Aggregation = Literal["worst", "p99", "mean"]

LABEL_RANKS = {"top1_drop": 1, "top5_drop": 5}
LABEL_LIMITS = tuple(LABEL_RANKS)


def _define_option(description: str, **constraints: Any) -> Any:
    return field(default=None, metadata=base.doc(description, **constraints))


def _define_fraction(description: str) -> Any:
    return _define_option(description, minimum=0, maximum=1)


@dataclass(frozen=True, kw_only=True)
class CustomMetric:
    """A metric of the user's own."""

    function: Path = field(metadata=base.doc("`file.py:name` of a function (baseline, candidate) -> number."))
    min: float | None = _define_option("The minimum value allowed, if higher is better.")
    max: float | None = _define_option("The maximum value allowed, if lower is better.")
    outputs: Literal["each", "all"] = field(
        default="each", metadata=base.doc("With `all`, the function gets two dicts of all outputs, not two arrays.")
    )

    def __post_init__(self) -> None:
        if (self.min is None) == (self.max is None):
            raise ValueError("give one of `min` and `max`")


@dataclass(frozen=True, kw_only=True)
class AccuracyLimits:
    """Limits on an output's distance from the fp32 baseline."""

    relative_error: float | None = _define_option("The maximum |y - y32| / |y32| (L2).", minimum=0)
    max_abs_error: float | None = _define_option("The maximum difference in any element.", minimum=0)
    cosine: float | None = _define_option("The minimum cosine similarity, for embeddings.", minimum=-1, maximum=1)
    psnr: float | None = _define_option("The minimum peak signal-to-noise ratio in dB, for images.")
    spectral_distance: float | None = _define_option(
        "The maximum relative error of the mel spectrogram, for audio.", minimum=0
    )
    kl_divergence: float | None = _define_option("The maximum mean KL divergence, in nats.", minimum=0)
    agreement: float | None = _define_fraction("The minimum fraction of equal elements in a non-float output.")
    top1_agreement: float | None = _define_fraction("The minimum fraction of unchanged top-1 predictions.")
    token_agreement: float | None = _define_fraction("The minimum fraction of unchanged next-token predictions.")
    exact_match: float | None = _define_fraction("The minimum fraction of unchanged generated texts.")
    word_error_rate: float | None = _define_option("The maximum WER of generated text against fp32's.", minimum=0)
    word_error_rate_increase: float | None = _define_option(
        "The maximum increase of the WER against the data's references, as a fraction of their words.", minimum=0
    )
    mask_iou: float | None = _define_fraction("The minimum mean IoU of a segmentation's classes.")
    top1_drop: float | None = _define_fraction("The maximum loss of top-1 accuracy, as a fraction. Needs labels.")
    top5_drop: float | None = _define_fraction("The maximum loss of top-5 accuracy, as a fraction. Needs labels.")
    custom: CustomMetric | None = field(default=None, metadata=base.doc("A metric of your own, and its limit."))
    over: Aggregation | None = field(default=None, metadata=base.doc("The aggregation. The default is `worst`."))
    mask: str | None = _define_option("An input, such as `attention_mask`, whose zeros mark positions to ignore.")

    def __post_init__(self) -> None:
        for name in LABEL_LIMITS:
            if getattr(self, name) == 1:
                raise ValueError(f"`{name}: 1` allows any loss. It is a fraction: write 0.01 for one point")

    def get_explicit_limits(self) -> dict[str, Any]:
        """The limits that were given, by name."""
        modifiers = ("over", "mask", "outputs", "ignore", "postprocess")
        return {name: value for name, value in vars(self).items() if value is not None and name not in modifiers}


@dataclass(frozen=True, kw_only=True)
class AccuracySpec(AccuracyLimits):
    """Limits for every output that they apply to, and for single outputs."""

    detections: DetectionSpec | None = field(default=None, metadata=base.doc("The limit for a detector."))
    outputs: Mapping[str, AccuracyLimits] = field(default_factory=dict, metadata=base.doc("Limits by output name."))
    ignore: tuple[str, ...] = field(default=(), metadata=base.doc("Outputs that no limit applies to."))
    postprocess: Path | None = field(
        default=None, metadata=base.doc("`file.py:name` of a function from all outputs to those that are compared.")
    )

    def get_explicit_limit_names(self) -> set[str]:
        """The name of each limit that was given, for all outputs or for one."""
        return {name for limits in (self, *self.outputs.values()) for name in limits.get_explicit_limits()}
