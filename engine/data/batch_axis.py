"""Find the batch axis of a model's inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.passes import traversal

from ..support.errors import DataError
from .inputs import Dim, InputSignature, ModelInput, get_interface_dims
from .spec import DataSpec

_BATCH_NAME = re.compile(r"batch|^(b|bs|bsz)$", re.IGNORECASE)
_LENGTH_NAME = re.compile(
    r"seq|time|frame|len|sample|step|token|node|edge|point|height|width|channel|^[tlshwc]$", re.IGNORECASE
)


@dataclass(frozen=True)
class BatchAxis:
    primary_input: ModelInput
    index_by_input: Mapping[str, int]
    """The index of the axis in each input that has it."""
    is_unambiguous: bool
    """False if the axis could also be a time axis or the rows of one matrix."""

    @property
    def axis_index(self) -> int:
        return self.index_by_input[self.primary_input.name]

    @property
    def dim(self) -> Dim:
        return self.primary_input.get_dim(self.axis_index)

    def pad_feed(self, feed: Mapping[str, Any], row_count: int) -> dict[str, Any]:
        """Repeat the last sample up to `row_count`. Zero padding could cause NaN or unrealistic ranges."""
        padded = dict(feed)
        for name, axis in self.index_by_input.items():
            if name in feed and 0 < (length := feed[name].shape[axis]) < row_count:
                padded[name] = feed[name].take(np.minimum(np.arange(row_count), length - 1), axis)
        return padded


def is_batch_name(dim: Dim) -> bool:
    return isinstance(dim, str) and bool(_BATCH_NAME.search(dim))


def find_batch_axis(inputs: InputSignature, spec: DataSpec) -> BatchAxis | None:
    """Return the axis `spec.batch_axis`, by default axis 0."""
    if spec.batch_axis == "none":
        return None
    axis_index = spec.batch_axis or 0
    candidates = [item for item in inputs.required if item.rank > axis_index]
    if not candidates:
        if spec.batch_axis is None:
            return None
        raise DataError(
            f"`data.batch_axis` is {axis_index}, but no input has that axis: the model takes {inputs}. "
            "Change or remove it."
        )
    primary_input = max(candidates, key=lambda item: (is_batch_name(item.get_dim(axis_index)), item.rank > 1))
    matches = {name: _find_matching_axis(item, primary_input, axis_index) for name, item in inputs.by_name.items()}
    axes = {name: axis for name, axis in matches.items() if axis is not None} | {primary_input.name: axis_index}
    is_unambiguous = spec.batch_axis is not None or _is_unambiguous_batch_axis(primary_input, inputs, axes)
    return BatchAxis(primary_input, axes, is_unambiguous)


def _find_matching_axis(model_input: ModelInput, primary_input: ModelInput, axis_index: int) -> int | None:
    dims, batch = (model_input.dims or ())[: model_input.rank], primary_input.get_dim(axis_index)
    if isinstance(batch, str) and batch in dims:
        return dims.index(batch)
    if not model_input.required or len(dims) <= axis_index:
        return None
    dim = dims[axis_index]
    if isinstance(dim, int):
        return axis_index if dim == batch else None
    # Exporters often name each input's batch axis differently, so any name without another meaning matches.
    has_other_meaning = dim is not None and (dim in (primary_input.dims or ()) or _LENGTH_NAME.search(dim))
    return None if has_other_meaning and not is_batch_name(dim) else axis_index


def _is_unambiguous_batch_axis(primary_input: ModelInput, inputs: InputSignature, axes: Mapping[str, int]) -> bool:
    first, *others = primary_input.dims or ()
    if is_batch_name(first) or first == 1:
        return True
    if not others or any(map(is_batch_name, others)) or _is_time_major(primary_input):
        return False
    if isinstance(first, str) and _LENGTH_NAME.search(first):
        return False
    # Some output must have a matching leading axis.
    leading = [(dims or (None,))[0] for dims in map(get_interface_dims, inputs.model.graph.outputs) if dims != ()]
    if not any(dim == first or not isinstance(dim, int) for dim in leading):
        return False
    return not isinstance(first, int) or all(item.name in axes for item in inputs.required if item.rank > 1)


def _is_time_major(model_input: ModelInput) -> bool:
    """Whether the graph iterates along axis 0 of `model_input`, or prepends a batch axis to it."""
    for node, index in model_input.value.uses():
        if index == 0 and traversal.is_op(node, "LSTM", "GRU", "RNN") and not node.attributes.get_int("layout", 0):
            return True
        if index == 0 and traversal.is_op(node, "Unsqueeze", "CumSum"):
            has_operand = len(node.inputs) > 1
            axes = traversal.get_constant_array(node.inputs[1]) if has_operand else node.attributes.get_ints("axes")
            if axes is not None and 0 in np.ravel(axes):
                return True
    return False
