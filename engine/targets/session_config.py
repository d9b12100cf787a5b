"""The resolved configuration of a session, from which both sessions and `open_model.py` are created."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from burnish.passes import capabilities

from ..support.errors import RecipeError
from .registry import TARGETS, Target
from .session_options import is_config_entry, parse_attribute_value

Shape = tuple[int, ...]
ShapeRanges = Mapping[str, tuple[Shape, Shape, Shape]]
"""The minimum, optimal and maximum shape of each input that has a dynamic axis."""

# Threads spin after a run by default, and would compete for cores with the session that is timed next.
_STOP_SPINNING_ENTRIES = {"session.force_spinning_stop": "1"}


@dataclass(frozen=True)
class SessionConfig:
    target: Target
    options: Mapping[str, str] = field(default_factory=dict)
    attributes: Mapping[str, capabilities.SettingValue] = field(default_factory=dict)
    """Attributes of `SessionOptions`. Enum members are given by name."""
    config_entries: Mapping[str, str] = field(default_factory=dict)
    device_type: str | None = None
    """CPU, GPU or NPU, to select a plugin's device. The default order is NPU, GPU, CPU."""
    device_index: int = 0
    use_graph_capture: bool = False
    """Runs with IO binding use graph capture, if the model allows it."""
    disabled_optimizers: tuple[str, ...] = ()
    emulator_options: Mapping[str, str] = field(default_factory=dict)
    """Provider options that are added if the device is an emulator."""

    @property
    def providers(self) -> list[tuple[str, dict[str, str]]]:
        """The `providers` argument of a session on a built-in provider."""
        providers = [(self.target.provider, dict(self.options))]
        if self.target.fallback_target:
            providers.append((TARGETS[self.target.fallback_target].provider, {"device_id": str(self.device_index)}))
        return providers

    @property
    def memory_index(self) -> int:
        """The device index of bound tensors. DirectML and WebGPU number the session's own adapter 0."""
        return self.device_index if self.target.memory_type == "cuda" else 0

    def with_options(self, options: Mapping[str, str]) -> SessionConfig:
        return replace(self, options={**self.options, **options})

    def with_graph_capture(self) -> SessionConfig:
        """Enable graph capture. Such a session ignores all tensors except those bound in its first run."""
        return self.with_options({self.target.capture_option or "": self.target.boolean_strings[True]})


def create_session_config(
    target: Target, settings: capabilities.SessionSettings, shapes: ShapeRanges | None = None
) -> SessionConfig:
    """Merge provider options. Precedence: `settings`, the profile for `shapes`, the defaults of `target`."""
    options = {
        **_select_defaults(target, target.options, settings),
        **_create_profile_options(target, shapes or {}),
        **{key: _format_setting(value, target.boolean_strings) for key, value in settings.options.items()},
    }

    capture = False
    if target.capture_option:
        capture = options.get(target.capture_option, "").lower() in ("1", "true")
        options[target.capture_option] = target.boolean_strings[False]

    device_type, device_id = None, options.get("device_id", "0")
    if not device_id.isdecimal():
        raise RecipeError(f"target.options.device_id must be a zero-based index, not {device_id!r}.", "device_id")
    if target.plugin_module:  # These two options select a plugin's device, and are not passed to the provider.
        options.pop("device_id", None)
        device_type = options.pop("device_type", "").upper() or None

    session = {**_STOP_SPINNING_ENTRIES, **settings.session, **target.required_session_options}
    attributes = {key: parse_attribute_value(key, value) for key, value in session.items() if not is_config_entry(key)}
    entries = {key: _format_setting(value, ("0", "1")) for key, value in session.items() if is_config_entry(key)}
    return SessionConfig(
        target,
        options,
        attributes,
        entries,
        device_type=device_type,
        device_index=int(device_id),
        use_graph_capture=capture,
        emulator_options=_select_defaults(target, target.emulator_options, settings),
    )


def _select_defaults(
    target: Target, defaults: Mapping[str, capabilities.SettingValue], settings: capabilities.SessionSettings
) -> dict[str, str]:
    """Return the `defaults` that `settings` neither overrides nor conflicts with."""
    return {
        key: _format_setting(value, target.boolean_strings)
        for key, value in defaults.items()
        if settings.options.keys().isdisjoint((key, *target.overriding_options.get(key, ())))
    }


def format_shape(shape: Shape) -> str:
    return "x".join(map(str, shape))


def is_valid_shape_profile(shapes: ShapeRanges) -> bool:
    """Providers split `name:1x3,other:1x8` at every comma and colon, with no escape syntax."""
    return not any(separator in name for name in shapes for separator in ":,")


def _create_profile_options(target: Target, shapes: ShapeRanges) -> dict[str, str]:
    if not target.profile_option or not shapes or not is_valid_shape_profile(shapes):
        return {}
    return {
        target.profile_option.format(bound): ",".join(
            f"{name}:{format_shape(shape_range[index])}" for name, shape_range in shapes.items()
        )
        for index, bound in enumerate(("min", "opt", "max"))
    }


def _format_setting(value: capabilities.SettingValue, booleans: tuple[str, str]) -> str:
    return booleans[value] if isinstance(value, bool) else str(value)
