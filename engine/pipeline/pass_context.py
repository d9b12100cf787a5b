"""The engine's implementation of the context that passes receive."""

import tempfile
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import onnx_ir as ir

from burnish.passes import capabilities, context, normalization, simulation

from ..models.temporary_model_store import TemporaryModelStore
from ..runtime.availability import resolve_target
from ..support.progress import Progress
from ..targets.session_config import ShapeRanges
from ..targets.shape_profiles import compute_shape_ranges
from ..targets.spec import TargetSpec

if TYPE_CHECKING:
    from ..runtime.session import Session


@dataclass(frozen=True)
class PassContext:
    """Imports ONNX Runtime on first use, since most runs with --no-eval do not need it."""

    target_spec: TargetSpec
    settings: capabilities.SessionSettings
    model_store: TemporaryModelStore
    directory: Path
    progress: Progress
    bench: context.PassEvaluator | None = None
    shape_ranges: ShapeRanges | None = None
    """The input shapes that a compiled engine must accept. None if there is no data to derive them from."""
    other_component_bytes: tuple[int, int] = (0, 0)

    @property
    def target(self) -> capabilities.TargetCapabilities:
        return resolve_target(self.target_spec, self.bench is not None and self.bench.is_on_target)

    @property
    def axis_ranges(self) -> Mapping[str, tuple[int, int, int]]:
        return {axis: self.target_spec.get_axis_range(axis) for axis in self.target_spec.shapes}

    def open_session(self, model: ir.Model, *, optimize: bool = False) -> Session:
        from ..runtime.session_factory import open_reference_session

        path = self.model_store.write_model(simulation.create_cpu_model(model))
        return open_reference_session(path, optimize=optimize)

    def compute(self, model: ir.Model, feed: context.Tensors) -> context.Tensors:
        normalization.name_nodes(model)
        with closing(self.open_session(model)) as session:
            return session.run(feed)

    def compile_model(self, model: ir.Model) -> context.CompilationResult:
        from ..runtime.compiler import compile_model

        shapes = compute_shape_ranges(model, self.target_spec, ()) if self.shape_ranges is None else self.shape_ranges
        path, directory = self.model_store.write_model(model), Path(tempfile.mkdtemp(dir=self.directory))
        feeds = map(self.bench.get_feed, range(min(self.bench.batch_count, 4))) if self.bench else ()
        return compile_model(path, self.target_spec.target, self.settings, shapes, directory, feeds)

    def set_status(self, text: str) -> None:
        self.progress.set_status(text)


def create_base_context(target: TargetSpec, directory: Path, progress: Progress) -> PassContext:
    """Return a context without evaluation, from which the context of each pass is derived."""
    return PassContext(target, target.settings, TemporaryModelStore(directory / "models"), directory, progress)
