"""Check that the baseline's outputs on the data are usable as an accuracy reference."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..data.dataset import DataBatch, Dataset
from ..support.errors import DataError
from .detection_validation import DetectionValidator
from .functions import Array, is_float
from .plan import AccuracyPlan, OutputPlan
from .scoring import apply_mask, compute_predictions, convert_to_array, iter_decisions, slice_sample, split_samples
from .spec import LABEL_LIMITS


class BaselineValidator:
    """Receives each batch once, then raises or yields warnings. It also fills each `OutputPlan.statistics`."""

    def __init__(self, plan: AccuracyPlan, dataset: Dataset) -> None:
        self._plan = plan
        self._is_synthetic, self._sorted_class_count = dataset.generated, dataset.sorted_classes
        self._sample_count = self._correct_count = self._class_count = 0
        self._has_class_scores = False
        """The classifier gives a score for each class, and not just its best one."""
        self._labels: set[int] = set()
        self._has_outputs = self._has_nonzero_outputs = self._has_nonzero_inputs = False
        self._non_finite_counts: Counter[str] = Counter()
        self._element_counts: Counter[str] = Counter()
        self._nonzero_counts: Counter[str] = Counter()
        self._detection_validator = DetectionValidator(plan.detector) if plan.detector else None
        self._unused_masks = {output.mask for output in plan.outputs.values() if output.mask}

    def add_batch(self, batch: DataBatch, outputs: Mapping[str, Array]) -> None:
        outputs = self._plan.select_outputs(outputs, batch.feed)
        self._sample_count += len(batch.sample_names)
        if not self._has_nonzero_inputs:
            self._has_nonzero_inputs = not batch.feed or any(map(_has_nonzero, batch.feed.values()))
        if self._detection_validator:
            self._detection_validator.add_batch(batch, outputs)
        for name, array in outputs.items():
            _add_statistics(self._plan.outputs[name], batch, array)
            if (mask := self._plan.outputs[name].mask) and _is_mask_applicable(np.asarray(batch.feed[mask]), array):
                self._unused_masks.discard(mask)
            finite = np.isfinite(array) if is_float(array) else np.ones(array.shape, bool)
            values = array[finite]
            self._has_outputs |= bool(values.size)
            self._has_nonzero_outputs = self._has_nonzero_outputs or _has_nonzero(values)
            if values.size < array.size:
                rows = range(len(batch.sample_names))
                self._non_finite_counts[name] += sum(not slice_sample(finite, batch, row).any() for row in rows)
            elif array.dtype.kind in "biu":
                self._element_counts[name] += array.size
                self._nonzero_counts[name] += int(np.count_nonzero(array))
        if name := self._plan.classifier or "":
            scores = slice_sample(outputs[name], batch, 0)
            self._labels.update(batch.labels or ())
            self._has_class_scores = is_float(scores)
            self._class_count = scores.size if self._has_class_scores else max(len(self._labels), 2)
            self._correct_count += sum(label_rank == 0 for _, label_rank in compute_predictions(outputs[name], batch))

    def iter_warnings(self) -> Iterator[str]:
        """Raises `DataError` if the data cannot verify some output."""
        hint = "Give real inputs with --data." if self._is_synthetic else "Check the data and its preprocessing."
        if self._detection_validator:
            yield from self._detection_validator.check_detections(hint)
        yield from self._plan.notes
        if not self._has_nonzero_outputs:
            if self._is_synthetic or not (self._has_outputs and self._has_nonzero_inputs):
                data = "generated inputs" if self._is_synthetic else "this data"
                message = f"The baseline's outputs are all empty, zero or NaN on {data}, so they can prove nothing."
                raise DataError(f"{message} {hint}", "empty_baseline")
            yield "The baseline's outputs are all zero on this data, so an all-zero output would pass."
        for mask in self._unused_masks:
            message = f"accuracy.mask: {mask!r} is all zeros, or no output's shape begins with its shape. Remove it."
            raise DataError(message, "unused_mask")
        for name, count in (+self._non_finite_counts).items():
            message = f"The baseline's {name!r} is all NaN or inf in {count} of {self._sample_count} samples"
            if 2 * count > self._sample_count:
                raise DataError(f"{message}, so it can prove nothing. {hint}", "non_finite_baseline")
            yield f"{message}."
        for rule in self._plan.rules:
            fraction = self._nonzero_counts[rule.output] / max(self._element_counts[rule.output], 1)
            if rule.metric.name == "agreement" and 0 < fraction <= 1 - rule.limit:
                yield (
                    f"Only {fraction:.2%} of {rule.output!r} is non-zero, so an all-zero output would meet its "
                    "`agreement` limit. Raise that limit, or use `mask_iou`."
                )
        if not self.has_valid_labels():
            yield f"{self._find_label_problem()} The labels do not match this model's classes, and were not used."
        elif self._plan.classifier and self._has_class_scores and max(self._labels) >= self._class_count:
            yield f"The label {max(self._labels)} is out of range for the model's {self._class_count:,} classes."

    def has_valid_labels(self) -> bool:
        """False for labels that are not the model's classes, such as image directories for an embedding model."""
        problem = self._find_label_problem() if self._plan.classifier else None
        if problem is None:
            return True
        has_label_limit = any(rule.metric.name in LABEL_LIMITS for rule in self._plan.rules)
        if self._has_missing_class_names():
            if has_label_limit:
                hint = "List every class, in the model's order, in a `data.classes` file."
                raise DataError(f"{problem} {hint}", "missing_classes")
        elif has_label_limit or self._class_count / 2 <= max(self._labels) <= self._class_count:
            raise DataError(
                f"{problem} This data can prove nothing: check that the labels are the class indices of "
                f"{self._plan.classifier!r}, counted from 0, and that the preprocessing is the model's."
                + ("" if has_label_limit else " If it is not a classifier, set `data.labels: none`."),
                "near_chance",
            )
        return False

    def _has_missing_class_names(self) -> bool:
        """Sorted class names give correct indices only if no class is missing."""
        return 0 < self._sorted_class_count < self._class_count

    def _find_label_problem(self) -> str | None:
        if self._has_missing_class_names():
            return (
                f"The labels name only {self._sorted_class_count:,} of the {self._class_count:,} classes of "
                f"{self._plan.classifier!r}, so their indices are not known."
            )
        top1, chance = self._correct_count / self._sample_count, 1 / self._class_count
        margin = min(max(2 * math.sqrt(chance * (1 - chance) / self._sample_count), 0.02), (1 - chance) / 2)
        if top1 > chance + margin:
            return None
        return f"The fp32 baseline gets {top1:.1%} of the labels right, which is near chance ({chance:.1%})."


def _add_statistics(plan: OutputPlan, batch: DataBatch, output: Array) -> None:
    for sample, mask, label in split_samples(plan, batch, output) if is_float(output) else ():
        reference = apply_mask(sample, mask)
        with np.errstate(all="ignore"):
            plan.statistics.scales.add_sample(reference)
            for kind, decisions in iter_decisions(plan, reference, label):
                plan.statistics.margins[kind].add_margins(decisions.compute_margins(reference))


def _has_nonzero(value: Any) -> bool:
    array = convert_to_array(value)
    return bool(array.size if array.dtype.kind in "OUS" else array.any())


def _is_mask_applicable(mask: Array, output: Array) -> bool:
    return bool(mask.any()) and output.shape[: mask.ndim] == mask.shape
