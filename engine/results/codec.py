"""Serialize records to JSON and back."""

import json
import math
import os
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import cattrs
from cattrs.cols import is_mapping

from burnish.passes import capabilities

from ..support.errors import DataError
from .records import FORMAT_VERSION, Report
from .redaction import restore_paths

_MAX_INDENTED_LENGTH = 200_000
"""Longer JSON, such as a profile with an entry for every node, is written without indentation."""


def _validate_scalar(value: Any, expected_type: type) -> Any:
    """By default cattrs coerces, so that null would become "None" and "false" would become True."""
    if not isinstance(value, str if expected_type is str else int | float):
        raise TypeError(f"expected {expected_type.__name__}")
    return value


def _add_hooks(converter: cattrs.BaseConverter) -> cattrs.BaseConverter:
    def unstructure_entries(value: Any) -> dict[str, Any]:
        """Dispatch on runtime types, as annotations may be unresolved, and a `Counter` must become a dict."""
        is_record = is_dataclass(value)
        entries = {field.name: getattr(value, field.name) for field in fields(value)} if is_record else value
        return {key: converter.unstructure(entry) for key, entry in entries.items()}

    converter.register_unstructure_hook_func(lambda cls: is_dataclass(cls) or is_mapping(cls), unstructure_entries)
    converter.register_unstructure_hook(float, lambda value: value if math.isfinite(value) else json.dumps(value))
    converter.register_structure_hook_func(lambda hint: hint == capabilities.SettingValue, lambda value, _: value)
    converter.register_structure_hook(str, _validate_scalar)
    converter.register_structure_hook(int, _validate_scalar)
    return converter


_CONVERTER = _add_hooks(cattrs.BaseConverter())
_VALIDATING_CONVERTER = _add_hooks(cattrs.Converter())
"""Names the key of an invalid value, but first generates code for each class, which would slow a cached run."""


def to_json(record: Any) -> str:
    """Return strict JSON, in which non-finite numbers are the strings "Infinity", "-Infinity" and "NaN"."""
    encoded = _CONVERTER.unstructure(record)
    text = json.dumps(encoded, separators=(",\n", ": "), check_circular=False)
    return (json.dumps(encoded, indent=1) if len(text) <= _MAX_INDENTED_LENGTH else text) + "\n"


def from_json[Record](value_type: type[Record], text: str | bytes) -> Record:
    return _CONVERTER.structure(json.loads(text), value_type)


def load_report(path: str | os.PathLike[str]) -> Report:
    """Read a `report.json`, or the one in an output directory."""
    path = Path(path) / "report.json" if Path(path).is_dir() else Path(path)
    try:
        data = json.loads(path.read_bytes())
        if data["format_version"] > FORMAT_VERSION:
            raise DataError(f"{path} was written by a newer Burnish. Upgrade Burnish to read it.", "newer_report")
        return restore_paths(_VALIDATING_CONVERTER.structure(data, Report), path.resolve().parent)
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}.", "unreadable_file") from error
    except (cattrs.BaseValidationError, ValueError, TypeError, KeyError, RecursionError) as error:
        is_validation_error = isinstance(error, cattrs.BaseValidationError)
        cause = cattrs.transform_error(error)[0] if is_validation_error else f"{type(error).__name__}: {error}"
        message = f"{path} is not a Burnish report, or is damaged ({cause}). Run its recipe again to rewrite it."
        raise DataError(message, "damaged_report") from error
