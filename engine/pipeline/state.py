"""The model, session settings and report rows after some of the passes."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from burnish.passes import base, capabilities

from .. import evaluation
from ..models.bundle import DEFAULT_COMPONENT, ModelBundle
from ..results.records import Row, find_result_row


@dataclass(frozen=True)
class PipelineState:
    bundle: ModelBundle
    settings: capabilities.SessionSettings
    rows: tuple[Row, ...]
    artifacts: tuple[Path, ...] = ()
    applied_passes: tuple[base.Pass, ...] = ()
    """The passes that changed the model itself."""
    is_timing_dependent: bool = False
    """A pass chose by timing, so the result is valid only on this machine."""
    has_undecided_timing: bool = False
    """A pass chose by an undecided timing, so the result must not be cached."""
    component: str = DEFAULT_COMPONENT
    """The component that the last pass ran on, or at first the task's main component."""
    last_pass_index: int = 0
    """The index of the first row of the last pass."""

    @property
    def last_pass_rows(self) -> tuple[Row, ...]:
        return self.rows[self.last_pass_index :]

    @property
    def model(self) -> ir.Model:
        return self.bundle.components[self.component]

    @property
    def has_failed(self) -> bool:
        return any(row.failures for row in self.rows)

    @property
    def is_lossy(self) -> bool:
        return any(row.kind == "lossy" and row.status == "changed" for row in self.rows)

    @property
    def result_row(self) -> Row:
        """The row that describes `model`."""
        return find_result_row(self.rows)

    def select_evaluators(self, evaluators: evaluation.Evaluators) -> evaluation.Evaluators:
        """Return the evaluators for variants of `model` within `bundle`."""
        return evaluators.select_component(self.bundle, self.component, None)

    def copy_artifacts(self, directory: Path) -> list[str]:
        """Copy `artifacts` into `directory`, each component's into a subdirectory. Return their relative paths."""
        names = []
        for file in self.artifacts:
            names.append(f"{file.parent.name}/{file.name}" if len(self.bundle.components) > 1 else file.name)
            (directory / names[-1]).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, directory / names[-1])
        return names

    def with_row(self, row: Row) -> PipelineState:
        return replace(self, rows=(*self.rows, row))

    def with_result_row(self, new_row: Row) -> PipelineState:
        old_row = self.result_row
        return replace(self, rows=tuple(new_row if row is old_row else row for row in self.rows))
