"""Score models against the baseline."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..data.dataset import Dataset
from ..metrics.aggregation import aggregate_scores, find_worst_samples
from ..metrics.score_store import ScoreStore, ScoreTable
from ..metrics.scoring import score_batch
from ..results.measurements import Accuracy
from ..support.progress import Progress
from .baseline import Baseline
from .output_store import OutputStore
from .session_pool import SessionSpec


@dataclass
class AccuracyEvaluator:
    """Caches the scores of each spec on each batch, so that the verdict reuses the work of a trial."""

    dataset: Dataset
    baseline: Baseline
    outputs: OutputStore
    directory: Path
    progress: Progress
    _score_stores: dict[Hashable, ScoreStore] = field(default_factory=dict)

    def compute_scores(
        self, spec: SessionSpec, batches: Sequence[int], description: str, store_outputs: bool = False
    ) -> ScoreTable:
        plan = self.baseline.get_or_create_plan()
        if spec.cache_key not in self._score_stores:
            self._score_stores[spec.cache_key] = ScoreStore(plan, self.directory)
        store = self._score_stores[spec.cache_key]
        pending = [index for index in dict.fromkeys(batches) if index not in store]
        runs = self.progress.track_items(
            self.outputs.iter_outputs(spec, pending, store_outputs), description, len(pending)
        )
        for index, (batch, actual) in zip(pending, runs, strict=True):
            store.add_batch(index, score_batch(plan, batch, self.baseline.get_outputs(index), actual))
        return store.read_scores(batches)

    def measure_accuracy(
        self, spec: SessionSpec, description: str, batches: Sequence[int] = (), store_outputs: bool = False
    ) -> Accuracy:
        """Return the accuracy of `spec` on `batches`, by default on all."""
        scores = self.compute_scores(spec, batches or range(len(self.dataset)), description, store_outputs)
        accuracy = aggregate_scores(self.baseline.get_or_create_plan(), scores, spec.execution_info)
        return replace(accuracy, worst=find_worst_samples(scores, self.dataset.__getitem__))
