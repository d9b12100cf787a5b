"""The lines and tables of a report on a model that generates tokens."""

from collections.abc import Iterator

from burnish.passes import base

from ..results.generation import GenerationAccuracy, TextComparison
from ..results.measurements import GenerationLatency, LatencyComparison
from .formatting import format_count, format_milliseconds, format_number, truncate_middle

_MAX_TEXT_LENGTH = 160


def format_generation_accuracy(accuracy: GenerationAccuracy) -> Iterator[str]:
    phases = f"prefill {format_number(accuracy.prefill_kl_divergence)}"
    phases += f", decode {format_number(accuracy.decode_kl_divergence)}"
    yield (
        f"Teacher-forced on {format_count(accuracy.tokens, 'token')}: "
        f"KL divergence {format_number(accuracy.kl_divergence)} ({phases}), "
        f"token agreement {format_number(accuracy.token_agreement)}, "
        f"perplexity {accuracy.perplexity:.4g} (fp32 {accuracy.baseline_perplexity:.4g})."
    )
    parts = [f"{base.format_percent(accuracy.exact_match)} of the texts equal fp32's"]
    if accuracy.word_error_rate is not None:
        parts.append(f"WER {accuracy.word_error_rate:.1%} against fp32")
    if (rate := accuracy.reference_word_error_rate) is not None:
        parts.append(f"WER {rate:.1%} against the references (fp32 {accuracy.baseline_reference_word_error_rate:.1%})")
    yield f"Greedy generation: {', '.join(parts)}."


def format_text_difference(text: TextComparison) -> str:
    baseline, candidate = (truncate_middle(each, _MAX_TEXT_LENGTH) for each in (text.baseline, text.candidate))
    return f"{text.sample} {format_differing_token(text)}: {baseline!r} became {candidate!r}"


def format_differing_token(text: TextComparison) -> str:
    index = text.first_differing_token
    return "is unchanged" if index is None else f"first differs at generated token {index + 1}"


def format_generation_latency(latency: GenerationLatency) -> str:
    def format_baseline(comparison: LatencyComparison) -> str:
        if comparison.baseline is None:
            return ""
        return f", against the source's {format_milliseconds(comparison.baseline.median_ms)}: {comparison.speedup_text}"

    first_token, step = latency.first_token, latency.decode_step
    return (
        f"Time to first token for a prompt of {format_count(latency.prompt_tokens, 'token')} is "
        f"{format_milliseconds(first_token.timing.median_ms)}{format_baseline(first_token)}. "
        f"Decode at a length of {latency.context_tokens:,} gives {latency.tokens_per_second:,.1f} tokens/s, or "
        f"{format_milliseconds(step.timing.median_ms)} a step{format_baseline(step)}."
    )
