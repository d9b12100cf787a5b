"""The accuracy of a model that generates tokens. The field names are keys of `report.json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TextComparison:
    """The free greedy generations of both models for one sample. Without a tokenizer, they are token ids."""

    sample: str
    baseline: str
    candidate: str
    first_differing_token: int | None = None
    """An index into the generated tokens. None if they are equal."""
    common_prefix: str = ""
    """The text before that token."""
    reference: str | None = None


@dataclass(frozen=True)
class DivergentStep:
    step: int
    """0 is the prefill, and 1 the first decode step."""
    sample: str
    kl_divergence: float

    def __str__(self) -> str:
        location = f"decode step {self.step}" if self.step else "the prefill"
        return f"the error starts at {location}, where the KL divergence is {self.kl_divergence:.3g} on {self.sample}"


@dataclass(frozen=True, kw_only=True)
class GenerationAccuracy:
    """Up to `baseline_perplexity`, the candidate is teacher-forced with the source's tokens on its own cache."""

    tokens: int
    """The number of scored positions."""
    kl_divergence: float
    prefill_kl_divergence: float
    decode_kl_divergence: float
    token_agreement: float
    perplexity: float
    baseline_perplexity: float
    exact_match: float
    """The fraction of samples whose free greedy generation equals the source's."""
    word_error_rate: float | None = None
    reference_word_error_rate: float | None = None
    baseline_reference_word_error_rate: float | None = None
    first_divergent_step: DivergentStep | None = None
    """Only if a limit is missed."""
    texts: tuple[TextComparison, ...] = ()
