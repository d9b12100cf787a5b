"""Write the final model of a job and the files that accompany it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from burnish.passes import capabilities

from ..models.bundle import ModelBundle, write_bundle
from ..models.components import select_copied_files
from ..output import artifacts
from ..output.layouts import Layout
from ..recipe.spec import Recipe
from ..results.records import Row
from ..support.files import compute_total_size
from ..targets.session_files import write_settings
from .component_selection import is_selected
from .state import PipelineState

if TYPE_CHECKING:
    from ..evaluation.evaluators import Evaluators


@dataclass
class Publisher:
    recipe: Recipe
    source_name: str
    main_component: str
    evaluators: Evaluators | None

    def record_provenance(self, state: PipelineState) -> None:
        for name, model in state.bundle.components.items():
            changed_by = {row.name for row in state.rows if row.status == "changed" and row.component in (None, name)}
            steps = [step for step in state.applied_passes if step.name in changed_by and is_selected(step, name)]
            artifacts.record_provenance(model, steps, self.source_name, self.recipe.target.target)

    def write_artifacts(
        self,
        state: PipelineState,
        directory: Path,
        filename: str,
        create_layout: Callable[[ModelBundle, capabilities.SessionSettings], Layout | None],
    ) -> tuple[PipelineState, dict[str, str]]:
        """Return `state` with the sizes of the written models, and the relative path of each."""
        self.record_provenance(state)
        row, target = state.result_row, self.recipe.target.target
        if layout := create_layout(state.bundle, state.settings):
            files = layout.write_files(directory)
        else:
            auxiliary_files = select_copied_files(state.bundle.auxiliary_files, self.recipe.output)
            files = write_bundle(replace(state.bundle, auxiliary_files=auxiliary_files), directory, filename)
        state.copy_artifacts(directory)
        if state.settings != capabilities.SessionSettings() or not target.is_cpu:
            shapes = self.evaluators.pool.shape_ranges if self.evaluators else None
            components = {name: (model, files[name][0]) for name, model in state.bundle.components.items()}
            write_settings(components, self.main_component, target, state.settings, shapes, directory)
        self.write_diagnostics(row, state.model, state.settings, directory)
        sizes = {name: replace(row.components[name], size_bytes=compute_total_size(files[name])) for name in files}
        paths = {name: files[name][0].relative_to(directory).as_posix() for name in files}
        return state if row.kind == "source" else state.with_result_row(row.with_components(sizes)), paths

    def write_diagnostics(
        self, row: Row, model: ir.Model, settings: capabilities.SessionSettings, directory: Path
    ) -> None:
        if self.evaluators and row.accuracy:
            artifacts.write_node_reports(row, model, directory)
            if self.recipe.save_outputs:
                cases = self.evaluators.diagnostics.iter_test_cases(model, settings)
                artifacts.write_saved_outputs(row, model, cases, directory, self.recipe.latency.has_limits)
