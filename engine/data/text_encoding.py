"""Convert text samples to the feed of a model that takes token ids or strings."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..support.errors import DataError
from . import tokenization
from .batch_axis import is_batch_name
from .batching import DataRequest
from .chat_template import ChatTemplate, load_chat_template
from .inputs import ModelInput
from .spec import DataSpec
from .synthetic.generator import FeedGenerator
from .synthetic.input_dataflow import infer_max_sequence_length
from .synthetic.input_roles import InputRole, analyze_input_usage
from .text_samples import TextSample

_ROLE_FIELDS = {InputRole.TOKENS: "ids", InputRole.MASK: "attention_mask", InputRole.SEGMENTS: "type_ids"}
_SURROGATE_PATTERN = re.compile(r"[\ud800-\udfff]")


class StringEncoder:
    """For a model that tokenizes its own input."""

    details: tuple[str, ...] = ()

    def __init__(self, primary_input: ModelInput, request: DataRequest) -> None:
        self.primary_input, self.has_batch_axis = primary_input, primary_input.rank > 0
        self._complete_feed = FeedGenerator.create_feed_completer({primary_input.name}, "text", request)

    def encode_samples(self, samples: Sequence[TextSample], batch_index: int) -> dict[str, Any]:
        if any(len(sample.texts) != 1 for sample in samples):
            raise DataError(f"The model takes one string, {self.primary_input}. Name one text column in `data.text`.")
        shape = (-1, *[1] * (self.primary_input.rank - 1)) if self.has_batch_axis else ()
        strings = np.array([sample.texts[0] for sample in samples], object).reshape(shape)
        return self._complete_feed({self.primary_input.name: strings}, batch_index)


class TokenEncoder:
    def __init__(self, source: Path, first_sample: TextSample, request: DataRequest) -> None:
        self._source, self._log_once = source, functools.cache(request.progress.log_message)
        self._inputs_by_role, self._table_size = _find_token_inputs(request)
        self.primary_input = token_input = self._inputs_by_role[InputRole.TOKENS]
        self.has_batch_axis = token_input.rank > 1
        spec, is_prompt = request.spec, request.task == "generation"
        if spec.batch_axis not in (None, 0, "none") or any(map(is_batch_name, (token_input.dims or ())[1:])):
            raise DataError(f"Text is fed as [batch, sequence], but the model takes {token_input}. Use a loader.")
        path = tokenization.locate_tokenizer(spec, request.model_location, request.progress)
        if path is None:
            raise create_missing_tokenizer_error(source)
        if spec.tokenizer is None:
            request.progress.log_message(f"Text is tokenized with {path}. Or set `data.tokenizer`.")
        tokenization.check_vocabulary(path, self._table_size, request.model_location)
        self._tokenizer_path, self._template = path, select_chat_template(path, first_sample, spec, is_prompt)
        self.details = ("with the chat template",) if self._template else ()
        self._tokenizer, self._max_length = tokenization.load_tokenizer(
            path,
            spec.max_tokens,
            request.get_axis_size((token_input.dims or (None,))[-1]),
            infer_max_sequence_length(request.inputs.model),
            is_prompt=is_prompt,
            is_chat=self._template is not None,
        )
        names = {item.name for item in self._inputs_by_role.values()}
        self._complete_feed = FeedGenerator.create_feed_completer(names, "text", request)

    def encode_samples(self, samples: Sequence[TextSample], batch_index: int) -> dict[str, Any]:
        texts = [format_sample(sample, self._template, self._source) for sample in samples]
        with tokenization.translate_tokenizer_errors(self._tokenizer_path):
            rows = self._tokenizer.encode_batch(texts)
        columns = {role: np.array([getattr(row, key) for row in rows], np.int64) for role, key in _ROLE_FIELDS.items()}
        lengths = columns[InputRole.MASK].sum(1)
        if not lengths.all():
            raise DataError(
                f"{self._source}, {samples[int(lengths.argmin())].name} has no tokens. Remove it.", "no_tokens"
            )
        if lengths.max() == self._max_length:
            self._log_once(f"Some lines of {self._source.name} reach {self._max_length} tokens, and are truncated.")
        if self._table_size and (largest_id := columns[InputRole.TOKENS].max()) >= self._table_size:
            raise tokenization.create_vocabulary_error(self._tokenizer_path, largest_id, self._table_size)
        feed = {item.name: columns[role].astype(item.dtype.numpy()) for role, item in self._inputs_by_role.items()}
        if not self.has_batch_axis:
            feed = {name: array[0] for name, array in feed.items()}
        return self._complete_feed(feed, batch_index, lengths)


def create_missing_tokenizer_error(source: Path) -> DataError:
    problem = f"{source} is text. Set `data.tokenizer` to a tokenizer.json, a vocab.txt or hf://org/repo."
    return DataError(problem, "no_tokenizer")


def select_chat_template(tokenizer: Path, sample: TextSample, spec: DataSpec, is_prompt: bool) -> ChatTemplate | None:
    """By default the template applies to conversations, and to the prompts of a model that has one."""
    is_required = spec.chat or bool(sample.messages)
    template = load_chat_template(tokenizer) if spec.chat is not False and (is_required or is_prompt) else None
    if is_required and template is None and spec.chat is not False:
        problem = f"The data needs a chat template, but there is none beside {tokenizer}."
        raise DataError(f"{problem} Add the model's tokenizer_config.json, or give plain text.", "no_chat_template")
    return template


def format_sample(sample: TextSample, template: ChatTemplate | None, source: Path) -> str | tuple[str, ...]:
    """Return the tokenizer's input: one text, or a pair."""
    location = f"{source}, {sample.name}"
    if _SURROGATE_PATTERN.search("".join((*sample.texts, *(str(item["content"]) for item in sample.messages)))):
        raise DataError(f"{location} has an unpaired surrogate escape, such as \\ud83d. Remove it.", "invalid_encoding")
    if template and len(sample.texts) < 2:
        return template.render_prompt(sample.messages or [{"role": "user", "content": sample.texts[0]}], location)
    if template or sample.messages:
        problem = "is a pair, which a chat template cannot format" if template else "needs the chat template"
        raise DataError(f"{location} {problem}. Set `data.chat: {'false' if template else 'true'}`.", "chat_mismatch")
    return sample.texts if len(sample.texts) == 2 else sample.texts[0]


def _find_token_inputs(request: DataRequest) -> tuple[dict[InputRole, ModelInput], int | None]:
    """Return the inputs that the tokenizer fills, and the row count of the embedding."""
    inputs = request.inputs
    candidates = inputs.by_name.values() if request.task == "generation" else inputs.required
    usages = {item.name: analyze_input_usage(item, inputs) for item in candidates}
    by_role: dict[InputRole, ModelInput] = {}
    for name, usage in usages.items():
        if usage.role in _ROLE_FIELDS and name not in request.spec.generate:
            by_role.setdefault(usage.role, inputs.by_name[name])
    if InputRole.TOKENS not in by_role:
        raise DataError(f"The data is text, but the model has no input for token ids: it takes {inputs}.")
    return by_role, usages[by_role[InputRole.TOKENS].name].table_size
