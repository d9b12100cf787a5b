"""Parse YAML into a tree of values with source positions."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from ..support.errors import RecipeError
from ..support.files import read_prefix

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000
MAX_DEPTH = 32
_MAX_ERRORS = 50

BACKSLASH_HINT = "In double quotes, write a path with `/`: a backslash there begins an escape."

type KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class SourcePosition:
    """A location for error messages, and the directory that relative paths are resolved against."""

    label: str
    base_directory: Path
    line: int = 0

    def __str__(self) -> str:
        return f"{self.label}:{self.line}" if self.line else self.label


@dataclass
class RecipeNode:
    """A dict or list of items, or a scalar. YAML scalars stay text until the schema says what they are."""

    value: Any
    origin: SourcePosition
    is_unquoted: bool = False

    def to_python(self) -> Any:
        if isinstance(self.value, dict):
            return {key: item.to_python() for key, item in self.value.items()}
        if isinstance(self.value, list):
            return [item.to_python() for item in self.value]
        return self.value

    def get_descendant(self, path: KeyPath) -> RecipeNode:
        item = self
        for key in path:
            item = item.value[key]
        return item


class ErrorCollector:
    """Collects errors, to report all of them in one `RecipeError`."""

    def __init__(self) -> None:
        self._line_by_message: dict[str, int] = {}
        self._invalid_paths: set[KeyPath] = set()

    def add_error(self, origin: SourcePosition, path: KeyPath, text: str) -> None:
        key_path = ".".join(key for key in path if isinstance(key, str))
        prefix = f"{key_path}: " if key_path and f" {key_path} " not in f"{origin} " else ""  # `--set KEY` has it.
        self._line_by_message[f"{origin}: {prefix}{text}"] = origin.line
        self._invalid_paths.update(path[:length] for length in range(len(path) + 1))
        if len(self._line_by_message) == _MAX_ERRORS:
            raise RecipeError(f"{self._format_errors()}\nStopped after {_MAX_ERRORS} errors.", "too_many_errors")

    def has_errors_under(self, path: KeyPath) -> bool:
        return path in self._invalid_paths

    def raise_if_any(self) -> None:
        if self._line_by_message:
            raise RecipeError(self._format_errors(), "invalid_recipe")

    def _format_errors(self) -> str:
        return "\n".join(sorted(self._line_by_message, key=self._line_by_message.__getitem__))


def create_tree(value: Any, origin: SourcePosition, depth: int = 0) -> RecipeNode:
    """The tree of a value given through the Python API."""
    if depth > MAX_DEPTH:
        raise create_depth_error(origin)
    if isinstance(value, RecipeNode):
        return value
    if hasattr(value, "tolist"):  # A NumPy number or array.
        value = value.tolist()
    if isinstance(value, Mapping):
        return RecipeNode({str(key): create_tree(child, origin, depth + 1) for key, child in value.items()}, origin)
    if isinstance(value, list | tuple):
        return RecipeNode([create_tree(child, origin, depth + 1) for child in value], origin)
    return RecipeNode(os.fspath(value) if isinstance(value, os.PathLike) else value, origin)


def read_small_file(path: Path) -> bytes:
    content = read_prefix(path, MAX_BYTES + 1, RecipeError)
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{path} is over {MAX_BYTES // 1024} kB, the size limit. Check the path.", "too_large")
    return content


def create_depth_error(position: object) -> RecipeError:
    return RecipeError(f"{position}: values are nested more than {MAX_DEPTH} deep, the limit.", "too_deep")


def load_tree(path: Path, errors: ErrorCollector) -> RecipeNode:
    return parse_yaml_tree(read_small_file(path), SourcePosition(str(path), path.absolute().parent, 1), errors)


def parse_yaml_tree(content: bytes | str, origin: SourcePosition, errors: ErrorCollector) -> RecipeNode:
    """The tree of a YAML text. Lines are recorded if `origin` has one."""
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        position = replace(origin, line=mark.line + 1) if mark and origin.line else origin
        raise RecipeError(f"{position}: this is not valid YAML: {error.problem}. {_get_syntax_hint(error)}") from error
    except yaml.YAMLError as error:
        raise RecipeError(f"{origin.label} is not UTF-8 text. Save it as UTF-8, if it is the right file.") from error
    except RecursionError:
        raise create_depth_error(origin.label) from None
    return RecipeNode(None, origin) if root is None else _YamlConverter(origin, errors).convert_node(root, root, 0)


def _get_syntax_hint(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "Indent with spaces, not tabs."
    if "escape" in str(error.problem):
        return BACKSLASH_HINT
    if error.problem_mark and "\N{NO-BREAK SPACE}" in (error.problem_mark.buffer or ""):
        return "Replace its no-break spaces with plain ones."
    return "Check the indentation and brackets."


class _YamlConverter:
    def __init__(self, origin: SourcePosition, errors: ErrorCollector) -> None:
        self._origin, self._errors = origin, errors
        self._value_count = self._character_count = 0

    def convert_node(self, node: yaml.Node, position_node: yaml.Node, depth: int) -> RecipeNode:
        origin = replace(self._origin, line=position_node.start_mark.line + 1) if self._origin.line else self._origin
        self._value_count += 1
        scalars = (part for part in {node, position_node} if isinstance(part, yaml.ScalarNode))
        self._character_count += sum(len(part.value) for part in scalars)
        if self._value_count > MAX_VALUES or self._character_count > MAX_BYTES or depth > MAX_DEPTH:
            raise RecipeError(
                f"{origin}: with its aliases expanded, this exceeds the limit of {MAX_VALUES:,} values, "
                f"{MAX_BYTES // 1024} kB or {MAX_DEPTH} levels. Use fewer aliases.",
                "too_large",
            )
        if isinstance(node, yaml.MappingNode):
            return RecipeNode(self._convert_mapping(node, depth), origin)
        if isinstance(node, yaml.SequenceNode):
            return RecipeNode([self.convert_node(child, child, depth + 1) for child in node.value], origin)
        assert isinstance(node, yaml.ScalarNode)
        return RecipeNode(None if node.tag.endswith(":null") else node.value, origin, is_unquoted=not node.style)

    def _convert_mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, RecipeNode]:
        entries: dict[str, RecipeNode] = {}
        merged: dict[str, RecipeNode] = {}
        for key, value in node.value:
            item = self.convert_node(value, key, depth + 1)
            if key.tag.endswith(":merge"):
                for source in item.value if isinstance(item.value, list) else [item]:
                    if not isinstance(source.value, dict):
                        self._errors.add_error(item.origin, (), "`<<` can merge only mappings")
                        break
                    merged = source.value | merged
            elif not isinstance(key, yaml.ScalarNode):
                self._errors.add_error(item.origin, (), "a key must be a plain name")
            elif key.value in entries:
                self._errors.add_error(item.origin, (), format_duplicate_key(key.value, entries[key.value]))
            else:
                entries[key.value] = item
        return merged | entries


def format_duplicate_key(key: str, first: RecipeNode) -> str:
    line_suffix = f" (first on line {first.origin.line})" if first.origin.line else ""
    return f"duplicate key {key!r}{line_suffix}. Keep one of them"
