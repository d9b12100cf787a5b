"""The baseline and the accuracy of a task that generates tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..metrics import generation
from ..metrics.generation import LOGITS, REFERENCE, TEXT, GenerationOutputs, TokenDecoder
from ..metrics.plan import AccuracyPlan
from ..metrics.score_store import ScoreTable
from ..results.generation import DivergentStep, GenerationAccuracy, TextComparison
from ..results.measurements import Accuracy
from ..support.errors import DataError
from ..tasks.generation import GenerationTask
from .accuracy_evaluator import AccuracyEvaluator
from .baseline import Baseline
from .batch_runner import BatchRunner
from .output_store import Outputs
from .session_pool import SessionSpec

_MAX_TEXT_COUNT, _MAX_DIFFERING_TEXT_COUNT = 6, 3
"""Each differing text costs another generation."""


@dataclass(kw_only=True)
class GenerationBaseline(Baseline):
    runner: BatchRunner
    decode_tokens: TokenDecoder | None

    def select_exact_outputs(self, outputs: Outputs) -> Outputs:
        return generation.select_comparable_logits(outputs)

    def compute_outputs(self, index: int) -> Outputs:
        """The source's free generation is also its teacher-forced run."""
        return self.outputs.get_outputs(self.spec, index, lambda: self.runner.get_reference(index))

    def _create_plan(self) -> AccuracyPlan:
        indices = range(len(self.dataset))
        has_references = bool(self.decode_tokens) and any(self.dataset[index].references for index in indices)
        decode_tokens = self.decode_tokens or generation.format_tokens
        plan = generation.create_generation_plan(self.limits, self.runner.task.name, decode_tokens, has_references)
        position_count = sum(
            generation.add_baseline_margins(plan, self.dataset[index], GenerationOutputs(**self.get_outputs(index)))
            for index in self.progress.track_items(indices, "Generating the fp32 baseline", len(indices))
        )
        if not position_count:
            message = "The baseline's logits are NaN or inf at every step, so they can prove nothing."
            raise DataError(f"{message} Check the model and its data.", "non_finite_baseline")
        return plan


@dataclass
class GenerationEvaluator(AccuracyEvaluator):
    baseline: GenerationBaseline

    def measure_accuracy(
        self, spec: SessionSpec, description: str, batches: Sequence[int] = (), store_outputs: bool = False
    ) -> Accuracy:
        """Only the accuracy on all batches has texts."""
        accuracy = super().measure_accuracy(spec, description, batches, store_outputs)
        scores = self.compute_scores(spec, batches or range(len(self.dataset)), description)
        means = {
            (output.name, key): summary.mean for output in accuracy.outputs for key, summary in output.metrics.items()
        }
        token_count, prefill_count, prefill_kl, decode_kl, loss, baseline_loss = (
            _sum_column(scores, key)
            for key in ("weight", "prefill_count", "prefill_kl", "decode_kl", "loss", "baseline_loss")
        )
        reference_error = means.get((REFERENCE, "word_error_rate"))
        error_increase = means.get((REFERENCE, "word_error_rate_increase"), 0)
        with np.errstate(all="ignore"):
            summary = GenerationAccuracy(
                tokens=int(token_count),
                kl_divergence=means.get((LOGITS, "kl_divergence"), math.nan),
                prefill_kl_divergence=float(prefill_kl / prefill_count),
                decode_kl_divergence=float(decode_kl / (token_count - prefill_count)),
                token_agreement=means.get((LOGITS, "token_agreement"), math.nan),
                perplexity=float(np.exp(loss / token_count)),
                baseline_perplexity=float(np.exp(baseline_loss / token_count)),
                exact_match=means[TEXT, "exact_match"],
                word_error_rate=means.get((TEXT, "word_error_rate")),
                reference_word_error_rate=reference_error,
                baseline_reference_word_error_rate=None
                if reference_error is None
                else reference_error - error_increase,
                first_divergent_step=self._find_divergent_step(scores) if accuracy.failed_checks else None,
                texts=() if batches else tuple(self._compare_texts(spec, scores)),
            )
        return replace(accuracy, generation=summary)

    def _find_divergent_step(self, scores: ScoreTable) -> DivergentStep | None:
        """Return the earliest divergent step of the samples whose KL divergence is at least the median."""
        steps, divergences = (scores.get_column(LOGITS, key) for key in ("divergent_step", "kl_divergence"))
        divergences = np.nan_to_num(divergences)
        candidates = np.flatnonzero(~np.isnan(steps) & (divergences >= np.sort(divergences)[len(divergences) // 2]))
        if not len(candidates):
            return None
        index = int(candidates[steps[candidates].argmin()])
        name = self.dataset[int(scores.batch_indices[index])].sample_names[scores.row_indices[index]]
        return DivergentStep(int(steps[index]), name, float(scores.get_column(LOGITS, "divergent_kl")[index]))

    def _compare_texts(self, spec: SessionSpec, scores: ScoreTable) -> Iterator[TextComparison]:
        """Yield the samples that differ earliest, then some that do not differ."""
        steps, runner = scores.get_column(LOGITS, "differing_step"), self.baseline.runner
        differing = np.argsort(steps, kind="stable")[: min(int((~np.isnan(steps)).sum()), _MAX_DIFFERING_TEXT_COUNT)]
        task, decode_tokens = spec.task or runner.task, self.baseline.decode_tokens or generation.format_tokens
        assert isinstance(task, GenerationTask)
        free_spec = replace(spec, task=replace(task, continues_freely=True))
        for index in [*differing, *np.flatnonzero(np.isnan(steps))][:_MAX_TEXT_COUNT]:
            batch_index, row = int(scores.batch_indices[index]), int(scores.row_indices[index])
            batch, step = self.dataset[batch_index], None if np.isnan(steps[index]) else int(steps[index])
            expected = self.baseline.get_outputs(batch_index)
            actual = expected if step is None else runner.run_batch(free_spec, batch_index)
            baseline_tokens, tokens = (GenerationOutputs(**run).get_generated_tokens(row) for run in (expected, actual))
            yield TextComparison(
                batch.sample_names[row],
                decode_tokens(baseline_tokens),
                decode_tokens(tokens),
                first_differing_token=step,
                common_prefix="" if step is None else decode_tokens(baseline_tokens[:step]),
                reference=batch.references[row] if batch.references else None,
            )


def _sum_column(scores: ScoreTable, key: str) -> np.float64:
    """A sample without a comparable position has no values. Any other NaN propagates."""
    total: np.float64 = scores.get_column(LOGITS, key)[scores.get_column(LOGITS, "weight") > 0].sum()
    return total
