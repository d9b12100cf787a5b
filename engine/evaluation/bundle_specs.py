"""Specs for a variant of one component, run together with the other components of its bundle."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from burnish.passes import capabilities

from ..models.bundle import ModelBundle
from ..tasks.base import Task
from .session_pool import SessionSpec
from .spec_factory import SpecFactory

type _SpecCreator = Callable[..., SessionSpec]


@dataclass
class BundleSpecFactory:
    """Each method is that of `SpecFactory`, applied to `model` in place of `component`, and to the rest of `bundle`."""

    factory: SpecFactory
    bundle: ModelBundle
    component: str
    task: Task | None = None
    """For a bundle from another tool, whose inputs may differ from the source's."""
    _companions: dict[Hashable, dict[str, SessionSpec]] = field(default_factory=dict)

    @property
    def is_on_target(self) -> bool:
        return self.factory.is_on_target

    def get_deployment_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        return self._create_spec(self.factory.get_deployment_spec, model, settings)

    def get_reference_spec(self, model: ir.Model) -> SessionSpec:
        return self._create_spec(self.factory.get_reference_spec, model)

    def get_deterministic_spec(self, model: ir.Model) -> SessionSpec:
        return self._create_spec(self.factory.get_deterministic_spec, model)

    def get_simulation_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        return self._create_spec(self.factory.get_simulation_spec, model, settings)

    def get_accuracy_spec(self, model: ir.Model, settings: capabilities.SessionSettings) -> SessionSpec:
        return self._create_spec(self.factory.get_accuracy_spec, model, settings)

    def get_switched_spec(
        self, model: ir.Model, settings: capabilities.SessionSettings, batch_count: int
    ) -> SessionSpec:
        """Return the spec of a `model` that simulates its own rounding. The other components are simulated too."""
        run_count = max(batch_count, 2)  # Its session serves many trials.
        spec = self.factory.get_disposable_spec(self.factory.get_user_options_spec(model, settings), run_count)
        return self._add_companions(spec, self.factory.get_simulation_spec, settings)

    def _create_spec(self, create: _SpecCreator, model: ir.Model, *arguments: object) -> SessionSpec:
        return self._add_companions(create(model, *arguments), create, *arguments)

    def _add_companions(self, spec: SessionSpec, create: _SpecCreator, *arguments: object) -> SessionSpec:
        key = create, repr(arguments)
        if key not in self._companions:
            self._companions[key] = {
                name: replace(create(model, *arguments), component=name)
                for name, model in self.bundle.components.items()
                if name != self.component
            }
        companions = self._companions[key]
        infos = [part.execution_info for part in (spec, *companions.values())]
        info = next((info for info in infos if info.method != "run"), spec.execution_info)
        kernels = sorted({name for each in infos for name in each.unmodelled_kernels})
        info = replace(info, unmodelled_kernels=tuple(kernels))
        return replace(spec, component=self.component, companions=companions, task=self.task, execution_info=info)
