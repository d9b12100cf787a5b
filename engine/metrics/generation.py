"""Score generated tokens and text against the source's."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.dataset import DataBatch
from ..support.errors import DataError, RecipeError
from . import distributions, functions
from .functions import Array
from .margins import ClassDecisions, MarginHistogram
from .plan import BEST_CLASS, AccuracyPlan, BaselineStatistics, LimitRule, OutputPlan
from .registry import METRICS, TEXT_METRICS, Metric
from .scoring import OutputScore, SampleScore
from .spec import AccuracySpec
from .text import count_word_errors, split_words

NO_TOKEN = -1
LOGITS, TEXT, REFERENCE = "logits", "text", "reference text"
"""The names under which next-token distributions, free generations and their match with references are reported."""

DEFAULT_LIMITS: Mapping[str, Mapping[str, float]] = {
    "generation": {"kl_divergence": 0.02, "token_agreement": 0.9},
    "encoder_decoder": {"kl_divergence": 0.02, "token_agreement": 0.95, "word_error_rate": 0.05},
}
DETAILS = (
    *("prefill_kl", "prefill_count", "decode_kl", "baseline_loss", "loss", "differing_step"),
    *("divergent_step", "divergent_kl"),
)
"""Further columns of `LOGITS`. The KL divergences and losses among them are sums over positions."""

_OUTPUT_OF_METRIC = {
    **dict.fromkeys(("kl_divergence", "token_agreement"), LOGITS),
    **dict.fromkeys(("exact_match", "word_error_rate"), TEXT),
    "word_error_rate_increase": REFERENCE,
}
_MIN_DIVERGENT_FRACTION = 0.1
"""A step is divergent if its KL divergence exceeds the limit, and this fraction of the sample's mean."""

type TokenDecoder = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class GenerationOutputs:
    """One model's run on a batch. Arrays are [row, position, ...]: the last prompt positions, then each step."""

    prompt: Array
    """[row, token]: the input of the prefill."""
    targets: Array
    """The next token of the prompt, or the one that the source generated."""
    is_scored: Array
    """False at padding and after the end of a row."""
    is_prompt: Array
    """[position]."""
    token_ids: Array
    logits: Array
    """The result of `distributions.reduce_logits` for `token_ids`."""
    target_logits: Array
    predictions: Array
    generated: Array
    """[row, step], with `NO_TOKEN` after EOS. Past a differing token, it is valid only after a free continuation."""
    vocabulary_size: Array

    @property
    def prompt_position_count(self) -> int:
        return int(self.is_prompt.sum())

    @property
    def step_count(self) -> int:
        return len(self.is_prompt) - self.prompt_position_count

    @property
    def is_comparable(self) -> Array:
        """The scored positions at which the logits are finite."""
        is_comparable: Array = self.is_scored & np.isfinite(self.logits[..., -1])
        return is_comparable

    def get_generated_tokens(self, row: int) -> list[int]:
        return [token for token in self.generated[row].tolist() if token != NO_TOKEN]


def format_tokens(tokens: Sequence[int]) -> str:
    """Stands in for a tokenizer, with one word for each token."""
    return " ".join(map(str, tokens))


def needs_text(spec: AccuracySpec, task_name: str) -> bool:
    """Whether every sample's free generation is scored."""
    return task_name == "encoder_decoder" or any(key.startswith("word_") for key in spec.get_explicit_limits())


def create_generation_plan(
    spec: AccuracySpec, task_name: str, decode_tokens: TokenDecoder, has_references: bool
) -> AccuracyPlan:
    stated = spec.get_explicit_limits()
    modifiers = [key for key in ("outputs", "mask", "ignore", "postprocess") if getattr(spec, key, None)]
    if inapplicable := [*sorted(stated.keys() - _OUTPUT_OF_METRIC.keys()), *modifiers]:
        message = f"accuracy.{inapplicable[0]} does not apply to `task: {task_name}`, which is evaluated on tokens."
        raise RecipeError(f"{message} Use {', '.join(_OUTPUT_OF_METRIC)}, or `task: forward`.", "inapplicable_limit")
    if "word_error_rate_increase" in stated and not has_references:
        message = "accuracy.word_error_rate_increase needs reference texts and a tokenizer."
        raise DataError(f"{message} Name the column of references in `data.reference`.", "missing_references")
    metrics = {**METRICS, **TEXT_METRICS}
    scores_text = needs_text(spec, task_name)

    def select_metrics(*names: str) -> dict[str, Metric]:
        return {name: metrics[name] for name in names}

    statistics = BaselineStatistics(margins={BEST_CLASS: MarginHistogram()})
    outputs = {
        LOGITS: OutputPlan(
            select_metrics("relative_error", "kl_divergence", "token_agreement"), statistics=statistics, details=DETAILS
        ),
        TEXT: OutputPlan(select_metrics("exact_match", *["word_error_rate"] * scores_text)),
    }
    if scores_text and has_references:
        outputs[REFERENCE] = OutputPlan(select_metrics("word_error_rate", "word_error_rate_increase"))
    limits = stated or DEFAULT_LIMITS[task_name]
    rules = tuple(
        LimitRule(
            _OUTPUT_OF_METRIC[key],
            metrics[key],
            limit,
            (spec.over or "mean") if key == "kl_divergence" else "mean",
            f"accuracy.{key}",
            is_explicit=bool(stated),
            margin_key=(LOGITS, BEST_CLASS) if key == "token_agreement" else None,
        )
        for key, limit in limits.items()
    )
    kl_limit = limits.get("kl_divergence", DEFAULT_LIMITS[task_name]["kl_divergence"])
    return AccuracyPlan(outputs, rules, score_samples=_GenerationScorer(outputs, decode_tokens, kl_limit).score_samples)


def add_baseline_margins(plan: AccuracyPlan, batch: DataBatch, outputs: GenerationOutputs) -> int:
    """Add the source's margins on one batch to `plan`, and return the number of its positions with finite logits."""
    rows = slice(len(batch.sample_names))
    logits = distributions.get_top_logits(outputs.logits[rows][outputs.is_comparable[rows]])
    if len(logits):
        plan.outputs[LOGITS].statistics.margins[BEST_CLASS].add_margins(_find_decisions(logits).compute_margins(logits))
    return len(logits)


def select_comparable_logits(outputs: Mapping[str, Array]) -> dict[str, Array]:
    """Return what an exact pass must preserve. A predicted token may change at a tie."""
    run = GenerationOutputs(**outputs)
    return {LOGITS: run.logits[run.is_scored]}


def _find_decisions(top_logits: Array) -> ClassDecisions:
    return ClassDecisions(top_logits.argmax(axis=1), rank=1, is_softmax=False, is_sigmoid=False)


@dataclass(frozen=True)
class _GenerationScorer:
    outputs: Mapping[str, OutputPlan]
    decode_tokens: TokenDecoder
    kl_limit: float

    def score_samples(
        self, batch: DataBatch, reference: Mapping[str, Any], actual: Mapping[str, Any]
    ) -> list[SampleScore]:
        runs = GenerationOutputs(**reference), GenerationOutputs(**actual)
        with np.errstate(all="ignore"):
            return [
                SampleScore({LOGITS: self._score_logits(*runs, row), **dict(self._score_text(*runs, batch, row))})
                for row in range(len(batch.sample_names))
            ]

    def _score_logits(self, expected: GenerationOutputs, actual: GenerationOutputs, row: int) -> OutputScore:
        positions = np.flatnonzero(expected.is_comparable[row])
        if not len(positions):
            return OutputScore(weight=0, decision_count=0, has_values=False)
        logits, other_logits = expected.logits[row, positions], actual.logits[row, positions]
        log_p, log_q = map(distributions.compute_log_probabilities, (logits, other_logits))
        divergences = np.nan_to_num(distributions.compute_kl_divergences(log_p, log_q), nan=math.inf, posinf=math.inf)
        top_logits, other_top_logits = map(distributions.get_top_logits, (logits, other_logits))
        p, q = (np.exp(distributions.get_top_logits(log_probabilities)) for log_probabilities in (log_p, log_q))
        steps = np.maximum(positions - expected.prompt_position_count, 0)
        is_prefill = steps == 0
        values = {
            "relative_error": functions.compute_relative_error(p, q),
            "kl_divergence": divergences.mean(),
            "token_agreement": np.mean(expected.predictions[row, positions] == actual.predictions[row, positions]),
            "prefill_kl": divergences[is_prefill].sum(),
            "prefill_count": is_prefill.sum(),
            "decode_kl": divergences[~is_prefill].sum(),
            "baseline_loss": _compute_loss(expected, row, positions),
            "loss": _compute_loss(actual, row, positions),
            "differing_step": _find_differing_step(expected, actual, row),
            **self._find_divergent_step(steps, divergences),
        }
        return OutputScore(
            {name: float(value) for name, value in values.items()},
            weight=len(positions),
            decision_count=len(positions),
            margin_errors={BEST_CLASS: _find_decisions(top_logits).measure_error(top_logits, other_top_logits)},
            new_non_finite=not np.isfinite(other_logits).all(),
        )

    def _find_divergent_step(self, steps: Array, divergences: Array) -> dict[str, float]:
        """Step 0 is the prefill, whose positions are averaged."""
        by_step = np.bincount(steps, divergences) / np.maximum(np.bincount(steps), 1)
        threshold = max(self.kl_limit, _MIN_DIVERGENT_FRACTION * np.mean(divergences, where=np.isfinite(divergences)))
        step = next(iter(np.flatnonzero(by_step > threshold)), None)
        return {} if step is None else {"divergent_step": int(step), "divergent_kl": by_step[step]}

    def _score_text(
        self, expected: GenerationOutputs, actual: GenerationOutputs, batch: DataBatch, row: int
    ) -> Iterator[tuple[str, OutputScore]]:
        tokens = expected.get_generated_tokens(row), actual.get_generated_tokens(row)
        if "word_error_rate" not in self.outputs[TEXT].metrics:
            yield TEXT, OutputScore({"exact_match": float(tokens[0] == tokens[1])})
            return
        texts = [self.decode_tokens(sequence) for sequence in tokens]
        baseline_words, words = map(split_words, texts)
        score = _score_words(baseline_words, words)
        yield TEXT, replace(score, values=score.values | {"exact_match": float(texts[0] == texts[1])})
        if REFERENCE in self.outputs:
            reference_words = split_words(batch.references[row]) if batch.references else None
            yield REFERENCE, _score_reference(reference_words, baseline_words, words)


def _score_words(expected: Sequence[str], actual: Sequence[str]) -> OutputScore:
    word_count = max(len(expected), 1)
    return OutputScore({"word_error_rate": count_word_errors(expected, actual) / word_count}, weight=word_count)


def _score_reference(reference: Sequence[str] | None, baseline: Sequence[str], actual: Sequence[str]) -> OutputScore:
    if reference is None:
        return OutputScore({"word_error_rate": 0, "word_error_rate_increase": 0}, weight=0, has_values=False)
    score = _score_words(reference, actual)
    increase = score.values["word_error_rate"] - _score_words(reference, baseline).values["word_error_rate"]
    return replace(score, values=score.values | {"word_error_rate_increase": increase})


def _compute_loss(run: GenerationOutputs, row: int, positions: Array) -> float:
    """Return the negative log-likelihood of the targets."""
    normalizers = distributions.compute_log_normalizer(run.logits[row, positions])
    return float(np.sum(normalizers - run.target_logits[row, positions]))


def _find_differing_step(expected: GenerationOutputs, actual: GenerationOutputs, row: int) -> float:
    pairs = zip(expected.get_generated_tokens(row), actual.get_generated_tokens(row), strict=False)
    return next((step for step, (token, other) in enumerate(pairs) if token != other), math.nan)
