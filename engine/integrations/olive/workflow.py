"""Read an Olive workflow, tracking consumed keys so that every other key is reported as an omission."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from burnish.passes import base

from ...recipe import document
from ...recipe.document import ErrorCollector, RecipeNode, SourcePosition, create_tree
from ...recipe.normalization import normalize_tree
from ...recipe.schema import Schema, get_json_types
from ...recipe.validation import validate_tree
from ...support.errors import RecipeError

STRING: Schema = {"type": "string", "minLength": 1}
BOOLEAN: Schema = {"type": "boolean"}
POSITIVE_INTEGER: Schema = {"type": "integer", "minimum": 1}
STRING_LIST: Schema = {"type": "array", "items": STRING}
SIZE_LIST: Schema = {"type": "array", "items": {"type": "integer", "minimum": 0}}
SHAPE_LIST: Schema = {"type": "array", "items": SIZE_LIST}
_SCALAR: Schema = {"type": ["boolean", "integer", "number", "string"]}
SCALAR_MAPPING: Schema = {"type": "object", "additionalProperties": _SCALAR}
_MAPPING: Schema = {"type": "object"}
NO_SUCH_OPTION = "Burnish has no such option."


@dataclass(frozen=True)
class Omission:
    """A part of the workflow that the recipe does not have."""

    name: str
    """Its dotted path in the workflow."""
    reason: str
    changes_model: bool
    """Olive would have made another model because of it."""

    def __str__(self) -> str:
        return f"{self.name}: {self.reason}"


@dataclass(eq=False)
class WorkflowSection:
    """One mapping of the workflow."""

    name: str
    origin: SourcePosition
    entries: dict[str, RecipeNode]
    affects_model: bool
    """Whether a key here that we do not know may change the model."""
    omissions: list[Omission] = field(default_factory=list)
    is_searchable: bool = False
    """It is a pass, where any option may be left to Olive's search."""
    _consumed_keys: set[str] = field(default_factory=set)
    _children: list[WorkflowSection] = field(default_factory=list)

    def __contains__(self, key: str) -> bool:
        return key in self.entries and self.entries[key].value is not None

    def has_type(self, key: str, value_type: type) -> bool:
        return key in self.entries and isinstance(self.entries[key].value, value_type)

    def read_value(self, key: str, schema: Schema, default: Any = None) -> Any:
        """The key's value, which the caller must carry over or omit."""
        node = self._consume_key(key)
        if node is None or (self.is_searchable and self._is_left_unset(key, node, schema)):
            return default
        return _validate_node(self.format_key_path(key), node, schema).to_python()

    def require_value(self, key: str, schema: Schema) -> Any:
        if (value := self.read_value(key, schema)) is None:
            raise self.create_error(f"the key {key!r} is missing")
        return value

    def read_section(self, key: str, *, nested: str = "", affects_model: bool | None = None) -> WorkflowSection:
        """Empty if it is not there. Olive takes some keys either beside the others or under one more key, `nested`."""
        node = self._consume_key(key) or RecipeNode({}, self.origin)
        return self._create_child(self.format_key_path(key), node, nested, affects_model)

    def read_sections(self, key: str, *, nested: str = "", affects_model: bool | None = None) -> list[WorkflowSection]:
        """The entries of a list, or the single mapping given instead of a list."""
        node = self._consume_key(key)
        nodes = [] if node is None else node.value if isinstance(node.value, list) else [node]
        names = (self.format_key_path(key) + f"[{index}]" * (len(nodes) > 1) for index in range(len(nodes)))
        return [self._create_child(*pair, nested, affects_model) for pair in zip(names, nodes, strict=True)]

    def omit_key(self, key: str, reason: str, *, changes_model: bool = False) -> None:
        self._consume_key(key)
        self.omissions.append(Omission(self.format_key_path(key), reason, changes_model))

    def omit_if_set(self, *keys: str, reason: str, changes_model: bool = False, unless: Any = None) -> None:
        """Omit each of `keys` that is set to anything but `unless`, the value that the recipe already implies."""
        schema = {**STRING, "enum": [unless]} if isinstance(unless, str) else {"type": ["boolean", "number"]}
        for key in keys:
            node = self._consume_key(key)
            value = node and normalize_tree(node, schema, ErrorCollector()).to_python()
            if value not in (None, unless, [], {}, "DEFAULT_VALUE"):
                self.omit_key(key, reason, changes_model=changes_model)

    def omit_remaining_keys(self, reason: str) -> None:
        for key in [key for key in self.entries if key not in self._consumed_keys]:
            self.omit_key(key, reason, changes_model=self.affects_model)

    def omit_section(self, reason: str, *, changes_model: bool = False) -> None:
        """Record one omission for all remaining keys of the section."""
        self._consumed_keys.update(self.entries)
        self._children.clear()
        self.omissions.append(Omission(self.name, reason, changes_model))

    def iter_unknown_keys(self) -> Iterator[Omission]:
        for key in self.entries:
            if key not in self._consumed_keys:
                hint = base.format_suggestion(key, self._consumed_keys)
                reason = f"Burnish does not know this key. {hint if hint.endswith('?') else ''}"
                yield Omission(self.format_key_path(key), reason.strip(), self.affects_model)
        for child in self._children:
            yield from child.iter_unknown_keys()

    def format_key_path(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key

    def create_error(self, text: str) -> RecipeError:
        return RecipeError(f"{self.origin}: {f'{self.name}: ' if self.name else ''}{text}.")

    def flatten_key(self, nested: str) -> None:
        """Merge the keys under `nested` into this section. As in Olive, a nested key takes precedence."""
        node = self._consume_key(nested)
        for key, inner in (_require_mapping(self.format_key_path(nested), node) if node else {}).items():
            if key in self:
                reason = f"`{nested}` also sets it, and takes precedence."
                self.omissions.append(Omission(self.format_key_path(key), reason, changes_model=False))
            self.entries[key] = inner

    def _consume_key(self, key: str) -> RecipeNode | None:
        self._consumed_keys.add(key)
        return self.entries[key] if key in self else None

    def _create_child(self, name: str, node: RecipeNode, nested: str, affects_model: bool | None) -> WorkflowSection:
        affects_model = self.affects_model if affects_model is None else affects_model
        child = WorkflowSection(name, node.origin, _require_mapping(name, node), affects_model, self.omissions)
        if nested:
            child.flatten_key(nested)
        self._children.append(child)
        return child

    def _is_left_unset(self, key: str, node: RecipeNode, schema: Schema) -> bool:
        is_choice_list = isinstance(node.value, list) and "array" not in get_json_types(schema)
        is_search_space = isinstance(node.value, dict) and "olive_parameter_type" in node.value
        if is_choice_list or is_search_space or node.value == "SEARCHABLE_VALUES":
            self.omit_key(key, "Burnish has no option search. Set one value.", changes_model=self.affects_model)
            return True
        return bool(node.value == "DEFAULT_VALUE")


def load_workflow(config: Path | Mapping[str, Any]) -> WorkflowSection:
    errors = ErrorCollector()
    if isinstance(config, Mapping):
        root = create_tree(config, SourcePosition("workflow", Path.cwd()))
    else:
        root = _load_json_tree(config) if config.suffix.lower() == ".json" else document.load_tree(config, errors)
    errors.raise_if_any()
    if not isinstance(root.value, dict) or "input_model" not in root.value:
        raise RecipeError(f"{root.origin.label} is not an Olive workflow, which is a mapping with an `input_model`.")
    workflow = WorkflowSection("", root.origin, dict(root.value), affects_model=True)
    workflow.flatten_key("engine")
    return workflow


def _load_json_tree(path: Path) -> RecipeNode:
    """YAML's reader would refuse the tabs that JSON is often indented with."""

    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries: dict[str, Any] = {}
        for key, value in pairs:
            if key in entries:
                raise RecipeError(f"{path}: duplicate key {key!r}. Keep one of them.")
            entries[key] = value
        return entries

    try:
        content = json.loads(document.read_small_file(path), object_pairs_hook=reject_duplicate_keys)
    except UnicodeError as error:
        raise RecipeError(f"{path} is not UTF-8 text. Save it as UTF-8, if it is the right file.") from error
    except ValueError as error:
        raise RecipeError(f"{path} is not valid JSON: {error}. Fix the syntax.") from error
    except RecursionError:
        raise document.create_depth_error(path) from None
    return create_tree(content, SourcePosition(str(path), path.parent))


def _require_mapping(name: str, node: RecipeNode) -> dict[str, RecipeNode]:
    if not isinstance(node.value, dict):
        _validate_node(name, node, _MAPPING)
    return dict(node.value)


def _validate_node(name: str, node: RecipeNode, schema: Schema) -> RecipeNode:
    errors = ErrorCollector()
    node = normalize_tree(node, schema, errors)
    validate_tree(RecipeNode({name: node}, node.origin), {"properties": {name: schema}}, errors)
    errors.raise_if_any()
    return node
