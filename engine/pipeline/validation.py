"""Run ONNX's checker on the result of a pass, tolerating the errors that the source already has."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import onnx_ir as ir

from burnish.passes import context, normalization, serialization, traversal

from ..models.reader import read_model, read_proto_without_weights
from ..models.validation import find_validation_error, is_only_output_shape_wrong, is_tolerated_error
from ..models.writer import estimate_serialized_size
from ..recipe.spec import Recipe
from ..results.records import ComponentSize, Row
from ..support.errors import ModelError
from .pass_context import PassContext


class ModelValidator:
    def __init__(self, recipe: Recipe, source_path: Path, pass_context: PassContext) -> None:
        self.check_source = cache(lambda: _check_source(recipe, source_path, pass_context))

    def validate_result(self, row: Row, component: str, model: ir.Model) -> Row:
        """Normalize `model`, and return `row` with its size, its node count and any validation error."""
        normalization.normalize_model(model)
        proto = serialization.serialize_without_weights(model)
        size = ComponentSize(estimate_serialized_size(model, proto), traversal.count_nodes(model))
        row = row.with_components({component: size})
        if not (error := find_validation_error(proto)):
            return row
        if self.check_source() is not None:
            return replace(row, notes=(*row.notes, f"Like the source, the model fails ONNX's check: {error}"))
        if is_only_output_shape_wrong(proto, error):
            return replace(row, notes=(*row.notes, f"The source declares a wrong output shape, which is kept: {error}"))
        return replace(row, failures=(*row.failures, f"it made an invalid model: {error}"))


def _check_source(recipe: Recipe, path: Path, pass_context: PassContext) -> str | None:
    """Return the source's validation error. Raise `ModelError` if ONNX Runtime cannot load the source either."""
    error = find_validation_error(read_proto_without_weights(path))
    if error is None or is_tolerated_error(error):
        return error
    source = read_model(path)  # The reader fixes some errors, such as unsorted nodes.
    error = find_validation_error(serialization.serialize_without_weights(source))
    if error and not recipe.evaluate:
        try:
            pass_context.open_session(source).close()
        except context.InferenceError:
            raise ModelError(
                f"{recipe.model} is not a valid model: {error}. Export it again.", "invalid_model"
            ) from None
    return error
