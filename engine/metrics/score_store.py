"""One model's per-sample scores, stored on disk, so that memory does not grow with the data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..support.indexed_file import IndexedFile
from .detection_map import ImageDetections
from .functions import Array
from .margins import MarginError
from .plan import AccuracyPlan
from .scoring import SampleScore

_SCORE_FIELDS = ("error", "weight", "decision_count", "has_values", "worst_slice", "new_non_finite", "changed_shape")

ColumnIndices = Mapping[tuple[str, str], int]
"""The column of each (output, score field or metric). Columns 0 and 1 are the batch index and the row index."""


@dataclass(frozen=True)
class ScoreTable:
    """A subset of the samples in a `ScoreStore`. Each property has one entry per sample."""

    table: Array
    columns: ColumnIndices
    shape_changes: Mapping[str, str]
    """An example for each output whose shape changed."""
    detections: Sequence[ImageDetections] = ()
    """Empty without COCO annotations."""

    def __len__(self) -> int:
        return len(self.table)

    @property
    def batch_indices(self) -> Array:
        return self.table[:, 0].astype(int)

    @property
    def row_indices(self) -> Array:
        return self.table[:, 1].astype(int)

    @property
    def errors(self) -> Array:
        """[sample, output]."""
        return self.table[:, [index for (_, key), index in self.columns.items() if key == "error"]]

    @property
    def predictions(self) -> Array | None:
        """[sample, baseline or candidate, top class or label rank]. None without labels."""
        tail = self.table[:, 2 + len(self.columns) :]
        return tail.reshape(-1, 2, 2) if tail.size else None

    def get_column(self, output: str, key: str) -> Array:
        """Return a score field or a metric, which is NaN where a changed shape left it unmeasured."""
        return self.table[:, self.columns[output, key]]

    def get_margin_errors(self, output: str, kind: str) -> tuple[Array, Array]:
        decreases, increases = (self.get_column(output, key) for key in _get_margin_keys(kind))
        return decreases, increases


def _get_margin_keys(*kinds: str) -> list[str]:
    return [f"{kind}:{direction}" for kind in kinds for direction in MarginError._fields]


class ScoreStore:
    def __init__(self, plan: AccuracyPlan, directory: Path) -> None:
        keys = [
            (name, key)
            for name, output in plan.outputs.items()
            for key in (*_SCORE_FIELDS, *output.metrics, *output.details, *_get_margin_keys(*output.statistics.margins))
        ]
        self._columns = {key: 2 + index for index, key in enumerate(keys)}
        self._batches = IndexedFile[Array](directory)
        self._detections = IndexedFile[list[ImageDetections]](directory)
        self._shape_changes: dict[str, str] = {}

    def __contains__(self, batch_index: int) -> bool:
        return batch_index in self._batches

    def add_batch(self, batch_index: int, samples: Sequence[SampleScore]) -> None:
        rows = []
        for row, sample in enumerate(samples):
            row_values: dict[tuple[str, str], float] = {}
            for name, score in sample.outputs.items():
                values = {key: getattr(score, key) for key in _SCORE_FIELDS} | score.values
                values["changed_shape"] = bool(score.changed_shape)
                for kind, error in score.margin_errors.items():
                    values.update(zip(_get_margin_keys(kind), error, strict=True))
                row_values |= {(name, key): value for key, value in values.items()}
                if score.changed_shape:
                    self._shape_changes.setdefault(name, score.changed_shape)
            predictions = (value for prediction in sample.predictions or () for value in prediction)
            rows.append((batch_index, row, *(row_values.get(key, math.nan) for key in self._columns), *predictions))
        self._batches[batch_index] = np.array(rows, np.float64)
        if detections := [sample.detections for sample in samples if sample.detections]:
            self._detections[batch_index] = detections

    def read_scores(self, batches: Sequence[int]) -> ScoreTable:
        """Return the samples of those `batches` that have been scored, in dataset order."""
        indices = sorted(set(batches))
        table = np.concatenate([self._batches[index] for index in indices if index in self])
        detections = [image for index in indices if index in self._detections for image in self._detections[index]]
        return ScoreTable(table, self._columns, self._shape_changes, detections)
