"""The dataset interface: batches that can be read repeatedly, by index."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class ImagePlacement:
    """Where an image file lies in the model's input: `input_xy = file_xy * scale + offset`."""

    input_size: tuple[int, int]
    """Height and width."""
    scale: tuple[float, ...]
    offset: tuple[int, ...]


@dataclass(frozen=True)
class DataBatch:
    """One feed for the model."""

    feed: Mapping[str, Any]
    sample_names: tuple[str, ...]
    """One name per sample, such as a file name or "row 17". A feed without a batch axis is one sample."""
    row_count: int | None = None
    """The length of the batch axis, including padding. None if there is no batch axis."""
    batch_axis: int = 0
    labels: tuple[int, ...] | None = None
    image_paths: tuple[Path, ...] = ()
    expected_outputs: Mapping[str, Any] | None = None
    """Outputs that were stored with the inputs, as in the ONNX test-data layout."""
    references: tuple[str, ...] | None = None
    """The text that each sample should generate, such as its transcript."""
    locate_image: Callable[[Path], ImagePlacement] | None = None


class Dataset(Protocol):
    """Holds no batch in memory, and may be read from several threads at once."""

    @property
    def description(self) -> str:
        """One line with the count, shapes and source of the samples."""

    @property
    def sample_count(self) -> int: ...

    @property
    def generated(self) -> bool: ...

    @property
    def labelled(self) -> bool: ...

    @property
    def unscaled_inputs(self) -> tuple[str, ...]:
        """Names of the generated float inputs whose real scale is neither stated nor known."""

    @property
    def extreme_feeds(self) -> Mapping[str, Mapping[str, Any]]:
        """Feeds at the ends of the inputs' known range, such as a white image, by description.

        They are not samples, and their dynamic axes may have other sizes than any batch has.
        """

    @property
    def sorted_classes(self) -> int:
        """The number of classes whose indices come from sorted order. 0 if the indices are explicit."""

    @property
    def iter_alternatives(self) -> Callable[[], Iterable[Dataset]]:
        """Yields the generated inputs at other sizes, for a model that fails on these. Real data has none."""

    def __len__(self) -> int:
        """The number of batches."""

    def __getitem__(self, index: int) -> DataBatch: ...
