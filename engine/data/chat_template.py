"""Render conversations with a tokenizer's chat template, in a sandbox: a template is data, and runs no code."""

import datetime
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox

from ..models.model_directory import CHAT_TEMPLATE_FILE
from ..support.errors import DataError
from .text_files import read_text_lines
from .tokenizer_files import read_special_tokens, read_tokenizer_settings

MAX_TEXT_LENGTH = 1 << 22
MAX_CALL_COUNT = 200_000

_DATE = datetime.datetime(2025, 1, 1)
"""Some templates insert the date. A fixed one keeps runs repeatable."""


class ChatTemplate:
    def __init__(self, source: str, tokenizer_path: Path) -> None:
        self._name = f"The chat template of {tokenizer_path}"
        self._special_tokens, self._sandbox = read_special_tokens(tokenizer_path), _BoundedSandbox()
        try:
            self._template = self._sandbox.compile_template(source)
        except (jinja2.TemplateError, RecursionError, SyntaxError, ValueError) as error:
            raise DataError(f"{self._name} is invalid: {error}. Set `data.chat: false`.", "invalid_template") from error

    def render_prompt(self, messages: Sequence[Mapping[str, Any]], location: str) -> str:
        """Return the text of `messages`, followed by the start of the assistant's reply."""
        self._sandbox.call_count, text = 0, ""
        try:
            for part in self._template.generate(self._special_tokens, messages=messages, add_generation_prompt=True):
                text += part
                if len(text) > MAX_TEXT_LENGTH:
                    raise jinja2.TemplateError(f"its result exceeds {MAX_TEXT_LENGTH:,} characters")
        except Exception as error:  # A template's expressions can raise anything.
            problem = f"{self._name} fails on {location}: {str(error).rstrip('.')}."
            raise DataError(f"{problem} Correct the messages, or set `data.chat: false`.", "template_failed") from error
        return text


def load_chat_template(tokenizer_path: Path) -> ChatTemplate | None:
    if (file := tokenizer_path.with_name(CHAT_TEMPLATE_FILE)).is_file():
        return ChatTemplate("".join(read_text_lines(file)), tokenizer_path)
    source = read_tokenizer_settings(tokenizer_path).get("chat_template")
    if isinstance(source, list):
        entries = (item for item in source if isinstance(item, dict))
        source = next((item.get("template") for item in entries if item.get("name") == "default"), None)
    return ChatTemplate(source, tokenizer_path) if isinstance(source, str) and source else None


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's tokens for training, and changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _BoundedSandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """The settings, filters and functions that Transformers gives a template, with limits on loops and repetition."""

    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols])
        self.call_count = 0
        self.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        self.filters["count_iterations"] = self._count_iterations
        self.globals |= {"raise_exception": _raise_template_error, "strftime_now": _DATE.strftime}

    def compile_template(self, source: str) -> jinja2.Template:
        tree = self.parse(source)
        for loop in list(tree.find_all(jinja2.nodes.For)):
            loop.iter = jinja2.nodes.Filter(loop.iter, "count_iterations", [], [], None, None, environment=self)
        return self.from_string(tree)

    def call(self, context: jinja2.runtime.Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        self._add_calls(1)
        return super().call(context, function, *arguments, **options)

    def call_binop(self, context: jinja2.runtime.Context, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(operand) if isinstance(operand, str | list | tuple) else abs(operand) for operand in (left, right)]
        if operator == "**" or sizes[0] * sizes[1] > MAX_TEXT_LENGTH:
            raise jinja2.TemplateError(f"the result of its operator {operator} may exceed {MAX_TEXT_LENGTH:,}")
        return super().call_binop(context, operator, left, right)

    @jinja2.pass_context  # Prevents constant folding of the filter.
    def _count_iterations(self, context: jinja2.runtime.Context, items: Iterable[Any]) -> list[Any]:
        self._add_calls(len(items := list(items)))
        return items

    def _add_calls(self, count: int) -> None:
        self.call_count += count
        if self.call_count > MAX_CALL_COUNT:
            raise jinja2.TemplateError(f"it exceeds {MAX_CALL_COUNT:,} calls and iterations")


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
