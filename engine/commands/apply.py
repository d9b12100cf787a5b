"""Run a recipe and return the model, with no output directory."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import onnx

from burnish.passes import serialization

from ..output.report_writer import add_timestamps
from ..pipeline.job import Feeds, open_job
from ..pipeline.model_source import resolve_model_object
from ..recipe.spec import Recipe
from ..results.records import Report
from ..support.errors import BurnishError, ModelError
from ..support.progress import Progress
from ..support.temporary_directory import create_temporary_directory


class LimitError(BurnishError):
    """A model missed a limit, or a stated limit could not be checked. `report` has the evidence."""

    exit_code = 1

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(report.reasons), report.verdict)
        self.report = report


@dataclass(frozen=True)
class Result:
    """A model that met its limits, with the evidence."""

    components: Mapping[str, onnx.ModelProto] = field(repr=False)
    """By name, such as `encoder` and `decoder`. A model of one file has the component `model`."""
    report: Report

    @property
    def model(self) -> onnx.ModelProto:
        """The only component."""
        if len(self.components) > 1:
            message = f"The model has the components {', '.join(self.components)}. Take one from `components`."
            raise ModelError(message, "several_components")
        return next(iter(self.components.values()))

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def apply_recipe(recipe: Recipe, model: object, progress: Progress, feeds: Feeds | None) -> Result:
    """A `model` in memory replaces the recipe's. Raises `LimitError` rather than return a model that did not pass."""
    with create_temporary_directory() as directory:
        resolved, feeds = resolve_model_object(recipe, model, feeds, progress, directory / "source")
        with open_job(resolved, progress, cache=False, feeds=feeds) as job:
            state = job.run_passes()
            report = add_timestamps(job.build_report(job.create_record(state.rows)), job.start_time)
            if model is not None:
                report = replace(
                    report, model=model.graph.name if isinstance(model, onnx.ModelProto) else recipe.name, recipe=""
                )
            if report.exit_code:
                raise LimitError(report)
            job.create_publisher().record_provenance(state)
            return Result(
                {name: serialization.to_proto(each) for name, each in state.bundle.components.items()}, report
            )
