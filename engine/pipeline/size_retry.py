"""Find sizes of generated inputs that the source model accepts, if it fails at those that Burnish chose first."""

from contextlib import closing, suppress

import onnx_ir as ir

from burnish.passes import context

from ..data.batch_axis import is_batch_name
from ..data.dataset import Dataset
from ..data.inputs import InputSignature
from ..evaluation.baseline import Baseline
from ..support.errors import BurnishError
from .pass_context import PassContext


def find_replacement_dataset(baseline: Baseline, model: ir.Model, pass_context: PassContext) -> Dataset | None:
    """Return None if the source runs on the baseline's dataset, or on none of its alternatives."""
    dims = (dim for item in InputSignature(model).required for dim in item.dims or ())
    if not baseline.dataset.generated or all(isinstance(dim, int) or is_batch_name(dim) for dim in dims):
        return None
    try:
        baseline.get_or_create_plan()
    except BurnishError as error:  # Any other error is raised again when the plan is needed.
        if error.code == "source_cannot_run":
            return _find_runnable_alternative(baseline.dataset, model, pass_context)
    return None


def _find_runnable_alternative(dataset: Dataset, model: ir.Model, pass_context: PassContext) -> Dataset | None:
    pass_context.set_status("Trying other input sizes")
    with closing(pass_context.open_session(model)) as session:
        for alternative in dataset.iter_alternatives():
            with suppress(context.InferenceError):
                session.run(alternative[0].feed)
                return alternative
    return None
