"""Infer the role of each input, which determines its valid values, from its uses or else from its name."""

import enum
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from burnish.passes import traversal

from ..inputs import InputSignature, ModelInput
from .input_dataflow import (
    Use,
    find_compute_uses,
    find_source_node,
    get_scalar_operand,
    get_table_size,
    is_cast_to_float,
)

MASK_FILL_VALUE = -10_000.0
"""An attention score with this offset has zero weight after a softmax."""

_LENGTH_OPERANDS = {("LSTM", 4), ("GRU", 4), ("RNN", 4), ("ReverseSequence", 1), ("Slice", 2)}
_COUNT_OPERANDS = {
    ("TopK", 1),
    ("Loop", 0),
    ("Tile", 1),
    ("ConstantOfShape", 0),
    ("Range", 1),
    ("NonMaxSuppression", 2),
}
_POSITIVE_OPERANDS = {("Div", 1), ("Mod", 1), ("Log", 0), ("Sqrt", 0), ("Reciprocal", 0), ("Range", 2)}
_FRACTION_OPERANDS = {("NonMaxSuppression", 3), ("NonMaxSuppression", 4), ("Dropout", 1), ("Bernoulli", 0)}
_SCALE_OPERANDS = {("Resize", 2), ("Upsample", 1)}
_MASK_OPERANDS = {
    *(("Mul", 0), ("Mul", 1), ("Sub", 1), ("Where", 0), ("And", 0), ("And", 1), ("Not", 0)),
    *(("Attention", 3), ("MultiHeadAttention", 4), ("EmbedLayerNormalization", 7)),
}
_ACTIVATION_OPERANDS = {("MatMul", 0), ("Gemm", 0), ("Conv", 0)}
_MAX_HYPERPARAMETER_ELEMENTS = 4
_MULTIPLIER_NAME = r"scale|speed|temperature|factor|noise_?w"


class InputRole(enum.Enum):
    SIGNAL = "any real numbers, or the whole range of a narrow integer"
    TOKENS = "embedding indices"
    SEGMENTS = "token type ids"
    POSITIONS = "position ids"
    MASK = "1 for valid steps, 0 for padding"
    PADDING_MASK = "0 for valid steps, 1 for padding"
    ADDITIVE_MASK = "a mask that is added to scores"
    LENGTH = "the valid length of a sequence"
    KV_CACHE = "keys and values of earlier tokens"
    USE_CACHE_FLAG = "whether there are earlier tokens"
    BRANCH_CONDITION = "a choice between branches"
    POSITIVE = "a scale, a divisor or a hyperparameter"
    FRACTION = "a threshold or a probability"
    RESIZE_SCALES = "a factor for each axis"
    COUNT = "a number of steps or results"
    SHAPE = "the target shape of a Reshape"
    IMAGE_SIZE = "the height and width of the image"
    ENUM_VALUE = "one of the integers that the graph tests for"
    SMALL_INTEGER = "integers of which nothing is known"


MASK_ROLES = (InputRole.MASK, InputRole.PADDING_MASK, InputRole.ADDITIVE_MASK)


@dataclass(frozen=True)
class InputUsage:
    role: InputRole
    uses: tuple[Use, ...]
    table_size: int | None = None
    """The row count of the smallest embedding that the input indexes."""

    @property
    def compared_constants(self) -> list[float]:
        """The scalar constants that `Equal` nodes compare the input with."""
        return list(_list_scalar_operands(self.uses, "Equal"))

    def is_consumed_by(self, *op_types: str) -> bool:
        return any(node.op_type in op_types and index == 0 for node, index in self.uses)


def analyze_input_usage(model_input: ModelInput, inputs: InputSignature) -> InputUsage:
    uses = tuple(find_compute_uses(model_input.value, inputs.model))
    table_size = min((row_count for use in uses if (row_count := get_table_size(*use))), default=None)
    if table_size:  # An offset that is added to the index reduces its valid range.
        table_size = max(1, table_size - int(max([0, *_list_scalar_operands(uses, "Add")])))
    features = _RoleFeatures(model_input, uses, is_only_input=len(inputs.required) == 1)
    if not table_size and (role := _infer_mask_role(features)):
        return InputUsage(role, uses)
    if features.matches_name(r"(im|image|img|orig\w*|target)_(shape|size)") and (model_input.dims or ())[-1:] == (2,):
        return InputUsage(InputRole.IMAGE_SIZE, uses)
    if table_size or model_input.dtype.is_integer():
        return InputUsage(_infer_integer_role(features, table_size), uses, table_size)
    return InputUsage(_infer_float_role(features), uses)


def has_known_scale(model_input: ModelInput, usage: InputUsage, inputs: InputSignature) -> bool:
    """Whether the input's role or element type determines the magnitude of its real values."""
    features = _RoleFeatures(model_input, usage.uses, is_only_input=len(inputs.required) == 1)
    if model_input.dtype == ir.DataType.STRING or not usage.uses:
        return True
    match usage.role:
        case InputRole.SIGNAL | InputRole.KV_CACHE:
            return model_input.dtype.is_integer()  # Generated over the full range of the type.
        case InputRole.POSITIVE:
            return features.is_hyperparameter and features.matches_name(_MULTIPLIER_NAME)
        case InputRole.SMALL_INTEGER:
            return not is_cast_to_float(model_input.value)
    return True


@dataclass(frozen=True)
class _RoleFeatures:
    model_input: ModelInput
    uses: tuple[Use, ...]
    is_only_input: bool
    """The only input of a model is never a mask or a hyperparameter by shape alone."""

    def matches_name(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.model_input.name, re.IGNORECASE))

    def is_used_as(self, slots: Collection[tuple[str, int]]) -> bool:
        return any((node.op_type, index) in slots for node, index in self.uses)

    @property
    def is_hyperparameter(self) -> bool:
        """Whether the input has a static shape with few elements."""
        sizes = [dim for dim in self.model_input.dims or () if isinstance(dim, int)]
        return len(sizes) == self.model_input.rank <= 2 and math.prod(sizes) <= _MAX_HYPERPARAMETER_ELEMENTS


def _infer_mask_role(features: _RoleFeatures) -> InputRole | None:
    model_input = features.model_input
    if model_input.rank and _is_scaled_to_mask(features.uses):
        return InputRole.PADDING_MASK
    if model_input.rank and features.matches_name("mask") and not features.matches_name("^has_"):
        consumers = (consumer for node, _ in features.uses if node.op_type == "Add" for consumer in node.successors())
        if model_input.dtype.is_floating_point() and any(consumer.op_type == "Softmax" for consumer in consumers):
            return InputRole.ADDITIVE_MASK
        return InputRole.PADDING_MASK if features.matches_name("pad") else InputRole.MASK
    if model_input.dtype == ir.DataType.BOOL:
        if features.matches_name("cache|past"):
            return InputRole.USE_CACHE_FLAG
        return InputRole.MASK if model_input.rank > 1 else InputRole.BRANCH_CONDITION
    # Attention masks are usually applied as (1 - mask) * -10000.
    inversions = (node for node, index in features.uses if (node.op_type, index) == ("Sub", 1))
    inverted_uses = (use for node in inversions for use in node.outputs[0].uses())
    return InputRole.MASK if model_input.rank and _is_scaled_to_mask(inverted_uses) else None


def _is_scaled_to_mask(uses: Iterable[Use]) -> bool:
    return any(factor <= MASK_FILL_VALUE for factor in _list_scalar_operands(uses, "Mul"))


def _infer_integer_role(features: _RoleFeatures, table_size: int | None) -> InputRole:
    model_input = features.model_input
    if features.matches_name(r"position|(^|_)pos(_|$)"):
        return InputRole.POSITIONS
    if features.matches_name("type_id|segment"):
        return InputRole.SEGMENTS
    if table_size:
        return InputRole.TOKENS
    is_per_sample_scalar = model_input.rank <= 1 or (model_input.dims or ())[1:] == (1,)
    is_length = features.is_used_as(_LENGTH_OPERANDS) or any(map(_is_range_comparison, features.uses))
    if is_per_sample_scalar and (is_length or features.matches_name("len")):
        return InputRole.LENGTH
    if features.is_used_as({("Reshape", 1)}) and model_input.rank == 1:
        return InputRole.SHAPE
    if features.is_used_as(_COUNT_OPERANDS):
        return InputRole.COUNT
    if features.matches_name("ids$|token"):
        return InputRole.TOKENS
    if features.is_hyperparameter and list(_list_scalar_operands(features.uses, "Equal")):
        return InputRole.ENUM_VALUE
    if model_input.dtype.bitwidth <= 16 and not features.is_hyperparameter:
        return InputRole.SIGNAL
    is_mask = model_input.rank > 1 and not features.is_only_input and features.is_used_as(_MASK_OPERANDS)
    return InputRole.MASK if is_mask else InputRole.SMALL_INTEGER


def _infer_float_role(features: _RoleFeatures) -> InputRole:
    model_input = features.model_input
    has_past_axis = any(str(dim).startswith("past") for dim in model_input.dims or ())
    if model_input.rank >= 3 and (features.matches_name("past|cache") or has_past_axis):
        return InputRole.KV_CACHE
    if features.is_used_as(_FRACTION_OPERANDS) or (features.is_hyperparameter and features.matches_name("thresh|prob")):
        return InputRole.FRACTION
    if any((node.op_type, index) in _SCALE_OPERANDS for node, index in model_input.value.uses()):
        return InputRole.RESIZE_SCALES
    is_data = features.is_only_input or features.is_used_as(_ACTIVATION_OPERANDS)
    is_positive = features.is_used_as(_POSITIVE_OPERANDS) or (features.is_hyperparameter and not is_data)
    return InputRole.POSITIVE if is_positive else InputRole.SIGNAL


def _list_scalar_operands(uses: Iterable[Use], op_type: str) -> Iterator[float]:
    """Yield the scalar constant operands of the `op_type` nodes in `uses`."""
    return (constant for use in uses if use[0].op_type == op_type and (constant := get_scalar_operand(use)) is not None)


def _is_range_comparison(use: Use) -> bool:
    node, index = use
    is_comparison = node.op_type.startswith(("Less", "Greater"))
    return is_comparison and traversal.is_op(find_source_node(node.inputs[1 - index]), "Range")
