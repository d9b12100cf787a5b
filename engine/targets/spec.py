"""The `target` section of a recipe."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from burnish.passes import base, capabilities

from .registry import TARGETS, Target, find_target
from .session_options import is_config_entry, parse_attribute_value


@dataclass(frozen=True, kw_only=True)
class TargetSpec:
    """The execution provider that the model is prepared for."""

    shorthand: ClassVar[str] = "provider"

    provider: str = field(
        default="cpu", metadata=base.doc(f"One of {', '.join(TARGETS)}, or ONNX Runtime's name for it.")
    )
    options: Mapping[str, str | int | float | bool] = field(
        default_factory=dict, metadata=base.doc("Provider options, passed to the provider unchanged.")
    )
    session: Mapping[str, str | int | float | bool] = field(
        default_factory=dict,
        metadata=base.doc("Attributes of `SessionOptions`, and configuration entries (the keys with a dot)."),
    )
    shapes: Mapping[str, int | tuple[int, ...]] = field(
        default_factory=dict,
        metadata=base.doc(
            "For TensorRT, the [min, optimal, max] size of each dynamic axis. The default is taken from the data."
        ),
    )
    io_binding: bool = field(
        default=False, metadata=base.doc("The application keeps its tensors on the device, through IO binding.")
    )

    def __post_init__(self) -> None:
        target = self.target
        for key, value in self.session.items():
            if is_config_entry(key):
                continue
            required = target.required_session_options.get(key, value)
            if parse_attribute_value(key, value) != parse_attribute_value(key, required):
                raise ValueError(f"{target.name} requires the session option {key}: {str(required).lower()}.")
        for axis in self.shapes:
            self.get_axis_range(axis)

    @property
    def target(self) -> Target:
        target = find_target(self.provider)
        if target is None:
            providers = [entry.provider for entry in TARGETS.values()]
            names = providers if self.provider.lower().endswith("provider") else list(TARGETS)
            hint = base.format_suggestion(self.provider, names)
            if self.provider.lower() in ("gpu", "npu"):  # The closest name would be arbitrary.
                hint = f"Name its execution provider: {', '.join(TARGETS)}."
            raise ValueError(f"There is no target {self.provider!r}. {hint}")
        return target.with_options(self.options)

    @property
    def settings(self) -> capabilities.SessionSettings:
        return capabilities.SessionSettings(dict(self.options), dict(self.session), self.io_binding)

    def get_axis_range(self, axis: str) -> tuple[int, int, int]:
        """Return the minimum, optimal and maximum size of `axis`. A single size applies to all three."""
        provided = self.shapes[axis]
        sizes = [provided] if isinstance(provided, int) else list(provided)
        if len(sizes) not in (1, 3) or sizes != sorted(sizes) or sizes[0] < 0:
            raise ValueError(f"The range of {axis!r} is {sizes}: give one size, or ascending [min, optimal, max].")
        return sizes[0], sizes[len(sizes) // 2], sizes[-1]
