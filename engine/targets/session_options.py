"""The attributes of ONNX Runtime's `SessionOptions` that a recipe may set, known without importing it."""

from collections.abc import Mapping

from burnish.passes import base, capabilities

_ATTRIBUTE_TYPES: Mapping[str, type] = {
    "enable_cpu_mem_arena": bool,
    "enable_mem_pattern": bool,
    "enable_mem_reuse": bool,
    "inter_op_num_threads": int,
    "intra_op_num_threads": int,
    "use_deterministic_compute": bool,
}

ENUM_CLASS_NAMES: Mapping[str, str] = {
    "execution_mode": "ExecutionMode",
    "execution_order": "ExecutionOrder",
    "graph_optimization_level": "GraphOptimizationLevel",
}
"""The class in `onnxruntime` of each attribute that takes an enumeration."""

# Each member is (alias, ONNX Runtime's name, integer value). A recipe may use any of the three.
_ENUM_MEMBERS: Mapping[str, tuple[tuple[str, str, int], ...]] = {
    "execution_mode": (("sequential", "ORT_SEQUENTIAL", 0), ("parallel", "ORT_PARALLEL", 1)),
    "execution_order": (("default", "DEFAULT", 0), ("priority", "PRIORITY_BASED", 1)),
    "graph_optimization_level": (
        ("disable", "ORT_DISABLE_ALL", 0),
        ("basic", "ORT_ENABLE_BASIC", 1),
        ("extended", "ORT_ENABLE_EXTENDED", 2),
        ("layout", "ORT_ENABLE_LAYOUT", 3),
        ("all", "ORT_ENABLE_ALL", 99),
    ),
}


def is_config_entry(key: str) -> bool:
    """Whether the key is a configuration entry. ONNX Runtime accepts arbitrary entries, so they are not validated."""
    return "." in key


def parse_attribute_value(key: str, value: capabilities.SettingValue) -> capabilities.SettingValue:
    """Validate `value` for attribute `key`, and normalize an enum member to its name. Raises `ValueError`."""
    if key in _ENUM_MEMBERS:
        for member in _ENUM_MEMBERS[key]:
            if str(value).lower() in (str(alias).lower() for alias in member):
                return member[1]
        choices = ", ".join(choice for choice, _, _ in _ENUM_MEMBERS[key])
        raise ValueError(f"The session option {key} must be one of {choices}, not {value!r}.")
    if key not in _ATTRIBUTE_TYPES:
        suggestion = base.format_suggestion(key, [*_ATTRIBUTE_TYPES, *_ENUM_MEMBERS])
        raise ValueError(f"There is no session option {key!r}. {suggestion}")
    if _ATTRIBUTE_TYPES[key] is bool:
        if value not in (True, False):
            raise ValueError(f"The session option {key} must be true or false, not {value!r}.")
        return bool(value)
    if type(value) is not int or value < 0:
        raise ValueError(f"The session option {key} must be an integer >= 0 (0 selects the default), not {value!r}.")
    return value
