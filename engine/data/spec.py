"""The `data` section of a recipe."""

# ruff: noqa: RUF009 (`_create_field` returns a `dataclasses.field`)

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from burnish.passes import base

from ..support.model_uri import Location
from .image_presets import PRESETS, ImagePreset, Interpolation, PresetName

doc = base.doc


def _create_field(description: str, **constraints: Any) -> Any:
    """Return a documented field that defaults to None. `constraints` are JSON Schema keywords."""
    return field(default=None, metadata=doc(description, **constraints))


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How an image file becomes the model's input. Layout, type and any fixed size come from the model."""

    shorthand: ClassVar[str] = "preset"

    preset: PresetName | None = _create_field("Named defaults for the other keys.")
    resize: int | None = _create_field("The shorter side before the center crop.", minimum=1)
    crop: int | tuple[int, ...] | None = _create_field("Crop side, or [height, width].")
    size: int | tuple[int, ...] | None = _create_field(
        "The image size if the model's is dynamic: one number, or [height, width]."
    )
    fit: Literal["crop", "stretch", "letterbox"] = field(
        default="crop", metadata=doc("How an image with another aspect ratio is resized.")
    )
    interpolation: Interpolation | None = _create_field("Resize filter. By default `bilinear`.")
    channels: Literal["rgb", "bgr", "grey", "gray"] | None = _create_field(
        "The model's channels. By default `rgb`, or `gray` for an input with one channel."
    )
    scale: float | None = _create_field(
        "Multiplies pixels of 0 to 255. By default 1/255, or 1 for an integer input.", exclusiveMinimum=0
    )
    mean: float | tuple[float, ...] | None = _create_field(
        "Subtracted after scaling: one number, or one per channel. By default 0."
    )
    std: float | tuple[float, ...] | None = _create_field(
        "Divisor after `mean`: one number, or one per channel. By default 1."
    )

    def __post_init__(self) -> None:
        for key, sides in (("crop", self.crop), ("size", self.size)):
            if sides is not None and (len(ensure_tuple(sides)) not in (1, 2) or min(ensure_tuple(sides)) < 1):
                raise ValueError(f"`{key}` must be a positive number of pixels, or [height, width].")
        if self.crop is not None and self.size is not None:
            raise ValueError("`crop` and `size` both set the final size. Keep one.")
        if self.fit != "crop" and (self.resize is not None or self.crop is not None):
            raise ValueError(f"`fit: {self.fit}` crops nothing. Give `size` instead of `resize` and `crop`.")
        if not self.accepts_channel_count(3):
            raise ValueError("`mean` and `std` must each be one number, or three.")
        if min(self.channel_stds) <= 0:
            raise ValueError("`std` must be above 0.")
        if (self.scale or self.defaults.scale) is None and max(self.channel_means) > 1:
            raise ValueError("`mean` is above 1, but pixels are scaled to 0..1 first. Add `scale: 1` to keep 0..255.")

    def accepts_channel_count(self, channels: int) -> bool:
        return {len(self.channel_means), len(self.channel_stds)} <= {1, channels}

    def apply_preset(self) -> ImageSpec:
        """Return a copy whose `scale`, `channels` and `interpolation` default to those of the preset."""
        return replace(
            self,
            scale=self.scale or self.defaults.scale,
            channels="gray" if self.channels == "grey" else self.channels or self.defaults.channels,
            interpolation=self.interpolation or self.defaults.interpolation,
        )

    @property
    def defaults(self) -> ImagePreset:
        return PRESETS[self.preset] if self.preset else ImagePreset()

    @property
    def channel_means(self) -> tuple[float, ...]:
        return ensure_tuple(self.defaults.mean if self.mean is None else self.mean)

    @property
    def channel_stds(self) -> tuple[float, ...]:
        return ensure_tuple(self.defaults.std if self.std is None else self.std)

    @property
    def has_explicit_normalization(self) -> bool:
        return any(value is not None for value in (self.preset, self.scale, self.mean, self.std))

    @property
    def final_size(self) -> tuple[int, int] | None:
        """The height and width from `crop` or `size`."""
        sides = self.crop or self.size
        return None if sides is None else (int(ensure_tuple(sides)[0]), int(ensure_tuple(sides)[-1]))


@dataclass(frozen=True, kw_only=True)
class GenerateSpec:
    """How to generate one input. Omitted keys are inferred from the graph."""

    shape: tuple[int, ...] | None = _create_field("The whole shape of one feed.")
    range: tuple[float, ...] | None = _create_field("Sample uniformly from [low, high], inclusive.")
    value: bool | int | float | str | tuple[int | float, ...] | None = _create_field(
        "One value for every element, or a list for the last axis or the whole input."
    )

    def __post_init__(self) -> None:
        if self.range is not None and self.value is not None:
            raise ValueError("Give `range` or `value`, not both.")
        if self.range is not None and (len(self.range) != 2 or not self.range[0] <= self.range[1]):
            raise ValueError("`range` must be [low, high].")
        if min(self.shape or (0,)) < 0:
            raise ValueError("`shape` cannot have negative sizes.")


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """The inputs on which accuracy and latency are measured. Without a `path`, they are generated."""

    shorthand: ClassVar[str] = "path"

    path: Path | None = _create_field(
        "An .npz or .npy file; a directory of .npz files, of test_data_set_N directories, of images or of audio "
        "files; a .txt, .csv, .tsv or .jsonl file; or loader.py:function."
    )
    text: tuple[str, ...] = field(
        default=(), metadata=doc("The table's column of text or messages, or two for sentence pairs.", maxItems=2)
    )
    label: str | None = _create_field("The table's column of classes. By default `label`, if there is one.")
    reference: str | None = _create_field("The table's column of expected transcripts or other generated text.")
    chat: bool | None = _create_field("Whether prompts go through the chat template. By default, if there is one.")
    sample_rate: int | None = _create_field(
        "The rate in Hz of a model that takes a waveform and has no preprocessor_config.json.", minimum=1
    )
    labels: Literal["none"] | Path | None = _create_field(
        "A CSV or .npy file of classes, or `none`. By default labels.csv, or subdirectory names."
    )
    classes: Path | None = _create_field("A file of class names, one per line, in output order.")
    image: ImageSpec | None = _create_field("How images are resized and normalized.")
    tokenizer: Location | None = _create_field(
        "A tokenizer.json or vocab.txt, its directory, or hf://org/repo. By default the model's own."
    )
    max_tokens: int | None = _create_field("Truncation length. By default the tokenizer's, or 512.", minimum=1)
    batch_size: int | None = _create_field(
        "Samples in each batch. By default the model's fixed batch size, or 1.", minimum=1
    )
    batch_axis: int | Literal["none"] | None = _create_field(
        "The axis along which samples lie, or `none` if the arrays are a single feed."
    )
    samples: int | None = _create_field("Maximum sample count, or the count to generate.", minimum=1)
    generate: Mapping[str, GenerateSpec] = field(
        default_factory=dict, metadata=doc("By input name: the `shape`, `range` or `value` to generate.")
    )
    axes: Mapping[str, int] = field(
        default_factory=dict, metadata=doc("Sizes for dynamic axes by name, such as {sequence: 128}.")
    )
    seed: int = field(default=0, metadata=doc("The seed for generated inputs.", minimum=0))

    def __post_init__(self) -> None:
        if isinstance(self.batch_axis, int) and self.batch_axis < 0:
            raise ValueError("`batch_axis` counts from 0, or is `none`.")
        if self.label and self.labels is not None and self.labels != "none":
            raise ValueError("`label` names a column and `labels` a file. Keep one.")
        if min(self.axes.values(), default=0) < 0:
            raise ValueError("A size in `axes` cannot be below 0.")


def ensure_tuple(numbers: float | tuple[float, ...]) -> tuple[float, ...]:
    return (numbers,) if isinstance(numbers, int | float) else tuple(numbers)
