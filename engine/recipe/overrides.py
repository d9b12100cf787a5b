"""Changes to a recipe from the command line or the Python API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..support.errors import RecipeError
from .document import ErrorCollector, RecipeNode, SourcePosition, create_tree, parse_yaml_tree
from .normalization import canonicalize_name

Overrides = Mapping[str, Any]
"""Values by dotted key, such as `accuracy.relative_error`. Their paths are relative to the working directory."""


def parse_assignments(assignments: Sequence[str]) -> dict[str, RecipeNode]:
    """The overrides that `--set KEY=VALUE` options ask for. A value is YAML."""
    overrides = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise RecipeError(f"--set {assignment}: write it as KEY=VALUE, such as accuracy.relative_error=0.02.")
        errors = ErrorCollector()
        overrides[key.strip()] = parse_yaml_tree(text, SourcePosition(f"--set {key.strip()}", Path.cwd()), errors)
        errors.raise_if_any()
    return overrides


def apply_override(root: RecipeNode, key: str, value: Any) -> None:
    """Set one dotted key in a normalized recipe."""
    node = create_tree(value, SourcePosition(f"the {key} argument", Path.cwd()))
    if key == "data" and isinstance(node.value, str):
        # The recipe's preprocessing still holds for other data, but its labels and generators do not.
        settings = _get_mapping_entries(root.value.get("data"))
        stale_keys = ("path", "generate", "labels") if "path" in settings else ("generate",)
        kept = {name: entry for name, entry in settings.items() if name not in stale_keys}
        node = RecipeNode(kept | {"path": node}, node.origin)
    elif key == "target" and isinstance(node.value, str):
        node = _replace_provider(_get_mapping_entries(root.value.get("target")), node)
    parent, segments = root, key.split(".")
    while True:
        child_key, segments = _resolve_segment(parent, segments, node.origin)
        if not segments:
            parent.value[child_key] = node
            return
        if isinstance(parent.value, dict) and not _has_entries(parent.value.get(child_key)):
            parent.value[child_key] = RecipeNode({}, node.origin)
        parent = parent.value[child_key]


def _has_entries(node: RecipeNode | None) -> bool:
    return node is not None and isinstance(node.value, dict | list)


def _get_mapping_entries(node: RecipeNode | None) -> dict[str, RecipeNode]:
    return node.value if node and isinstance(node.value, dict) else {}


def _replace_provider(settings: dict[str, RecipeNode], provider: RecipeNode) -> RecipeNode:
    """Shapes describe the model, so they carry over to another provider. Options belong to one provider."""
    is_same = "provider" in settings and str(settings["provider"].value).casefold() == provider.value.casefold()
    kept = {name: entry for name, entry in settings.items() if is_same or name == "shapes"}
    return RecipeNode(kept | {"provider": provider}, provider.origin)


def _resolve_segment(parent: RecipeNode, segments: list[str], origin: SourcePosition) -> tuple[Any, list[str]]:
    """The key or index in `parent` that `segments` starts with, and the remaining segments."""
    if isinstance(parent.value, dict):
        # Session entries have dots of their own, as in `target.session.session.disable_prepacking`.
        if segments[0] == "session" and len(segments) > 2 and "provider" in parent.value:
            return "session", [".".join(segments[1:])]
        if ".".join(segments) in parent.value:
            return ".".join(segments), []
        return canonicalize_name(segments[0], parent.value), segments[1:]
    if isinstance(parent.value, list):
        for index, entry in enumerate(parent.value):
            name = next(iter(_get_mapping_entries(entry)), "")
            if segments[0] == str(index):
                remaining = segments[1:]
                options = _strip_pass_name(remaining, name)
                return index, [name, *(remaining if options is None else options)] if name and remaining else remaining
            if (options := _strip_pass_name(segments, name)) is not None:
                return index, [name, *options]
    raise RecipeError(f"{origin}: the recipe has no entry {segments[0]!r} there. Name one of its passes, or an index.")


def _strip_pass_name(segments: list[str], name: str) -> list[str] | None:
    """Return `segments` without the prefix `name`, or None. `Class` is an alias of `file.py:Class`."""
    for alias in (name, name.rpartition(":")[2]):
        segment_count = alias.count(".") + 1
        if canonicalize_name(".".join(segments[:segment_count]), [alias]) == alias:
            return segments[segment_count:]
    return None
