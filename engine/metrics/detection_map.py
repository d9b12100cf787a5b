"""Mean average precision against COCO annotations, computed by faster-coco-eval."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import lazy_loader
import numpy as np

from ..data.dataset import DataBatch
from ..support.errors import DataError
from .functions import Array

_MIN_BASELINE_MAP = 0.01
_MAX_NORMALIZED_COORDINATE = 2
_GROUP_COUNT = 10
_T_QUANTILES = (6.31, 2.92, 2.35, 2.13, 2.02, 1.94, 1.89, 1.86, 1.83)
"""Student's one-sided 95% quantile for 1 to 9 degrees of freedom."""


class ImageDetections(NamedTuple):
    """Both models' detections in one image, as rows of x, y, width, height, score and class in the file's pixels."""

    image_index: int
    baseline: Array
    candidate: Array


class MapComparison(NamedTuple):
    baseline: float
    candidate: float
    margin: float
    """The distance from the drop to its one-sided 95% upper bound."""

    @property
    def drop(self) -> float:
        return self.baseline - self.candidate


def _parse_instances(dataset: Any) -> tuple[dict[tuple[str, ...], int], list[int], list[list[dict[str, Any]]]]:
    """Return the image index of each `file_name`'s path parts, the sorted category ids, and each image's boxes."""
    indices = {image["id"]: index for index, image in enumerate(dataset["images"])}
    names = (str(image["file_name"]).replace("\\", "/") for image in dataset["images"])
    files = {PurePosixPath(name).parts: index for index, name in enumerate(names)}
    if not len(indices) == len(files) == len(dataset["images"]):
        raise ValueError("two images have the same `id` or `file_name`")
    categories = {_parse_integer(category["id"]) for category in dataset["categories"]}
    annotations: list[list[dict[str, Any]]] = [[] for _ in indices]
    for item in dataset["annotations"]:
        box, category = [float(number) for number in item["bbox"]], _parse_integer(item["category_id"])
        if len(box) != 4 or not all(map(math.isfinite, box)):
            raise ValueError(f"the `bbox` {box[:8]} is not [x, y, width, height]")
        if item["image_id"] not in indices or category not in categories:
            raise ValueError(f"the `image_id` {item['image_id']!r} or the `category_id` {category} is not listed")
        fields = {"bbox": box, "area": box[2] * box[3], "iscrowd": _parse_integer(item.get("iscrowd") or 0)}
        annotations[indices[item["image_id"]]].append(fields | {"category_id": category})
    return files, sorted(categories), annotations


def _parse_integer(value: Any) -> int:
    """Accept 3, 3.0 and "3", as annotation tools write them."""
    if not (number := float(value)).is_integer() or abs(number) >= 2**31:
        raise ValueError(f"{value!r} is not a 32-bit integer")
    return int(number)


class CocoEvaluator:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._category_ids: Callable[[int], int] = int
        try:
            self._image_indices, self._categories, self._annotations = _parse_instances(json.loads(path.read_bytes()))
        except OSError as error:
            raise DataError(f"The annotations {path} cannot be read: {error.strerror}.", "data_not_found") from error
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise DataError(
                f"{path} is not a COCO instances file with `images`, `annotations` and `categories` "
                f"({type(error).__name__}: {error}). Convert the annotations to that format.",
                "invalid_annotations",
            ) from error
        self._last_comparison: tuple[Sequence[ImageDetections], MapComparison] | None = None

    def locate_detections(self, batch: DataBatch, row: int, baseline: Array, candidate: Array) -> ImageDetections:
        """Map rows of two corners, score and class from the model's input to the image file of sample `row`."""
        assert batch.locate_image is not None
        file = batch.image_paths[row]
        suffixes = (file.parts[start:] for start in range(len(file.parts)))
        index = next((self._image_indices[parts] for parts in suffixes if parts in self._image_indices), None)
        if index is None:
            message = f"No `file_name` in {self._path} matches {file.name}. Annotate the image, or remove it."
            raise DataError(message, "missing_annotation")
        placement = batch.locate_image(file)

        def convert_rows(rows: Array) -> Array:
            corners = rows[:, :4].reshape(-1, 2, 2)
            if np.abs(corners).max(initial=0) <= _MAX_NORMALIZED_COORDINATE:
                corners = corners * placement.input_size[::-1]
            corners = (corners - placement.offset) / placement.scale
            return np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0], rows[:, 4:]])

        return ImageDetections(index, convert_rows(baseline), convert_rows(candidate))

    def select_category_ids(self, images: Sequence[ImageDetections]) -> str:
        """Choose the mapping of classes to category ids that gives the baseline the highest mAP, and describe it."""
        by_index = dict(enumerate(self._categories))
        mappings: dict[str, Callable[[int], int]] = {
            "each class is a category id": int,
            "the classes are the sorted categories from 0": lambda index: by_index.get(index, -1),
            "the classes are the sorted categories from 1": lambda index: by_index.get(index - 1, -1),
            # Roboflow's exports begin with a category that is only the parent of the others.
            "the classes are the sorted categories after the first": lambda index: by_index.get(index + 1, -1),
        }
        results = {}
        for description, self._category_ids in mappings.items():
            results[description] = self._compute_map([(image.image_index, image.baseline) for image in images])
        description = max(results, key=results.__getitem__)
        self._category_ids = mappings[description]
        if results[description] < _MIN_BASELINE_MAP:
            raise DataError(
                f"The baseline's mAP against {self._path.name} is {results[description]:.3f}, so it can prove nothing. "
                "Check `box_format`, the image preprocessing, and that the categories are the model's classes.",
                "near_chance",
            )
        return f"The baseline's mAP against {self._path.name} is {results[description]:.4f}; {description}."

    def compare_models(self, images: Sequence[ImageDetections]) -> MapComparison:
        """The result for the last `images` object is cached, since the check and its bound both need it."""
        if self._last_comparison is None or self._last_comparison[0] is not images:
            self._last_comparison = images, self._compare_images(images)
        return self._last_comparison[1]

    def _compare_images(self, images: Sequence[ImageDetections]) -> MapComparison:
        """The margin comes from the spread of the drop over disjoint groups of images."""

        def compute_maps(group: Sequence[ImageDetections]) -> tuple[float, float]:
            return (
                self._compute_map([(image.image_index, image.baseline) for image in group]),
                self._compute_map([(image.image_index, image.candidate) for image in group]),
            )

        baseline, candidate = compute_maps(images)
        count = min(_GROUP_COUNT, len(images))
        if count < 2:
            return MapComparison(baseline, candidate, math.inf)
        drops = [np.subtract(*compute_maps(images[start::count])) for start in range(count)]
        return MapComparison(baseline, candidate, _T_QUANTILES[count - 2] * float(np.std(drops, ddof=1)) / count**0.5)

    def _compute_map(self, images: Sequence[tuple[int, Array]]) -> float:
        """Return COCO's AP over IoU 0.5 to 0.95 for pairs of image index and detections, or 0 without any."""
        truth = [item | {"image_id": index} for index, _ in images for item in self._annotations[index]]
        results = [
            {"image_id": index, "bbox": row[:4], "score": row[4], "category_id": self._category_ids(round(row[5]))}
            for index, rows in images
            for row in rows.tolist()
        ]
        if not truth or not results:
            return 0.0
        library = lazy_loader.load("faster_coco_eval", error_on_import=True)
        ground_truth = library.COCO(
            {
                "images": [{"id": index} for index, _ in images],
                "categories": [{"id": category} for category in self._categories],
                "annotations": [item | {"id": index} for index, item in enumerate(truth, 1)],
            }
        )
        evaluation = library.COCOeval_faster(
            ground_truth, ground_truth.loadRes(results), "bbox", print_function=lambda _: None
        )
        evaluation.evaluate()
        evaluation.accumulate()
        precision = evaluation.eval["precision"][..., 0, -1]  # All areas, and 100 detections for each image.
        return float(precision[precision >= 0].mean()) if (precision >= 0).any() else 0.0
