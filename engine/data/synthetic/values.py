"""Generate values that match an input's role and are consistent within a batch."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..batching import DataRequest
from ..inputs import Array, ModelInput, Shape, get_interface_dims
from .dynamic_dimensions import InputShapeResolver, ShapesByInput
from .input_roles import MASK_FILL_VALUE, MASK_ROLES, InputRole, InputUsage
from .tokens import MIN_SEQUENCE_LENGTH, TextTokens, create_zipf_tokens

_SEQUENCE_ROLES = (InputRole.TOKENS, InputRole.SIGNAL, InputRole.MASK, InputRole.SMALL_INTEGER)
_MIN_EMBEDDING_SIZE = 32
_LEFT_PADDED_BATCHES = (1, 6)
"""Batch indices modulo 8."""


@dataclass(frozen=True)
class BatchValueGenerator:
    """Generates the values of one batch."""

    request: DataRequest
    usages: Mapping[str, InputUsage]
    shape_resolver: InputShapeResolver
    batch_index: int
    shapes: ShapesByInput
    valid_lengths: Array | None
    """The unpadded length of each row, if real data provides it."""
    text_tokens: Mapping[str, TextTokens]
    """By input name, where the tokenizer is known."""

    def generate_values(self, model_input: ModelInput, random: np.random.Generator) -> Any:
        """Return values that broadcast to the input's shape."""
        usage, shape = self.usages[model_input.name], self.shapes[model_input.name]
        steps = np.arange(shape[-1]) if shape else np.array(0)
        match usage.role:
            case InputRole.TOKENS:
                return self._generate_tokens(model_input, shape, random)
            case InputRole.SEGMENTS:
                return (steps >= steps.size / 2) * (min(usage.table_size or 1, 2) - 1)
            case InputRole.POSITIONS:
                positions = steps + self.shape_resolver.get_past_length(self.shapes)
                if self._is_left_padded and len(shape) == 2:
                    positions = np.maximum(self._create_attention_mask(shape).cumsum(-1) - 1, 0)
                return np.minimum(positions, usage.table_size - 1) if usage.table_size else positions
            case InputRole.MASK:
                return self._create_attention_mask(shape)
            case InputRole.PADDING_MASK:
                return ~self._create_attention_mask(shape)
            case InputRole.ADDITIVE_MASK:
                return np.where(self._create_attention_mask(shape), 0, MASK_FILL_VALUE)
            case InputRole.LENGTH:
                lengths = self._get_valid_lengths(math.prod(shape), self._infer_sequence_length(model_input))
                return lengths.reshape(shape)
            case InputRole.USE_CACHE_FLAG:
                return self.shape_resolver.get_past_length(self.shapes) > 0
            case InputRole.BRANCH_CONDITION:
                return (steps + self.batch_index) % 2 == 0
            case InputRole.POSITIVE:
                return random.uniform(0.7, 1.2, shape)
            case InputRole.FRACTION:
                return random.uniform(0.2, 0.6, shape)
            case InputRole.RESIZE_SCALES:
                return np.where(steps < 2, 1, 2)
            case InputRole.COUNT:
                return 2
            case InputRole.SHAPE:
                return self._infer_reshape_target(model_input, steps.size)
            case InputRole.IMAGE_SIZE:
                return self.shape_resolver.get_image_size(self.shapes)
            case InputRole.ENUM_VALUE:
                return usage.compared_constants[0]
            case InputRole.SMALL_INTEGER:
                is_divisor = any(node.op_type in ("Div", "Mod") and index == 1 for node, index in usage.uses)
                return 1 if is_divisor or not shape else random.integers(0, 2, shape)
            case InputRole.SIGNAL | InputRole.KV_CACHE:
                return self._generate_signal(model_input, shape, random)

    def _has_role(self, role: InputRole) -> bool:
        return any(usage.role is role for usage in self.usages.values())

    def _generate_signal(self, model_input: ModelInput, shape: Shape, random: np.random.Generator) -> Array:
        if model_input.dtype.is_integer():
            return random.integers(int(model_input.dtype.min), int(model_input.dtype.max), shape, endpoint=True)
        samples = random.standard_normal(shape, np.float32)
        # A long vector beside tokens is a speaker or style embedding, whose norm is near 1.
        is_vector = model_input.rank <= 2 and min(shape[-1:], default=0) >= _MIN_EMBEDDING_SIZE
        if is_vector and self._has_role(InputRole.TOKENS):
            return samples / math.sqrt(shape[-1])
        return samples

    def _create_attention_mask(self, shape: Shape) -> Array:
        valid_lengths = self._get_valid_lengths(shape[0] if len(shape) > 1 else 1, shape[-1])
        positions = np.arange(shape[-1])[:: -1 if self._is_left_padded else 1]
        return positions < valid_lengths.reshape(-1, *[1] * (len(shape) - 1))

    @property
    def _is_left_padded(self) -> bool:
        """Whether this batch is padded on the left, as batched generation does. Only a mask can express that."""
        return (
            self.batch_index % 8 in _LEFT_PADDED_BATCHES
            and self.valid_lengths is None
            and not self._has_role(InputRole.LENGTH)
            and any(usage.role is InputRole.TOKENS and self._is_masked(name) for name, usage in self.usages.items())
        )

    def _is_masked(self, name: str) -> bool:
        """Whether a generated mask has the shape of this input."""
        masks = (other for other, usage in self.usages.items() if usage.role in MASK_ROLES)
        return any(self.shapes[mask] == self.shapes[name] and mask not in self.request.spec.generate for mask in masks)

    def _generate_tokens(self, model_input: ModelInput, shape: Shape, random: np.random.Generator) -> Array:
        zipf, batch = create_zipf_tokens(self.usages[model_input.name]), self.request.batch_axis
        axis = len(shape) - 1
        if batch and batch.index_by_input.get(model_input.name) == axis:
            axis -= 1
        if axis < 0 or shape[axis] < MIN_SEQUENCE_LENGTH or not math.prod(shape):
            return zipf.sample_ids(shape, random)
        source = self.text_tokens.get(model_input.name, zipf)
        lengths = {name for name, usage in self.usages.items() if usage.role is InputRole.LENGTH}
        has_length_input = lengths - set(self.request.spec.generate)
        is_padded = axis == len(shape) - 1 and (self._is_masked(model_input.name) or has_length_input)
        mask = np.moveaxis(np.broadcast_to(self._create_attention_mask(shape) if is_padded else True, shape), axis, -1)
        ids = np.full(mask.shape, source.pad_id, np.int64)
        for offset, row in enumerate(np.ndindex(mask.shape[:-1])):
            ids[row][mask[row]] = source.generate_sequence(int(mask[row].sum()), self.batch_index + offset, random)
        return np.moveaxis(ids, -1, axis)

    def _get_valid_lengths(self, row_count: int, length: int) -> Array:
        """Return the unpadded length of each row, which masks and length inputs share."""
        if self.valid_lengths is not None:
            return np.resize(self.valid_lengths, row_count)
        fractions = np.random.default_rng([self.request.spec.seed, self.batch_index]).uniform(0.5, 0.9, row_count)
        valid_lengths: Array = np.maximum(fractions * length, min(1, length)).astype(np.int64)
        for name, source in self.text_tokens.items():
            if self.shapes[name][-1:] == (length,):
                valid_lengths[:] = [source.round_length(count) for count in valid_lengths]
        # Some models derive the axis size from the longest length. Masks are also tested without padding.
        if self._has_role(InputRole.LENGTH) or self.batch_index % 4 == 3:
            valid_lengths[:1] = length
        return valid_lengths

    def _infer_sequence_length(self, length: ModelInput) -> int:
        """Return the size of the axis that `length` describes: a dynamic axis of the most similarly named input."""
        for node, index in self.usages[length.name].uses:
            source = node.inputs[0]
            if index == 4 and source and source.name and source.name in self.shapes:  # A recurrent layer's input.
                return self.shapes[source.name][node.attributes.get_int("layout", 0)]
        batch, candidates = self.request.batch_axis, []
        for name, usage in self.usages.items():
            model_input = self.request.inputs.by_name[name]
            if usage.role in _SEQUENCE_ROLES and not model_input.is_sequence:
                similarity = difflib.SequenceMatcher(a=name, b=length.name).ratio()
                for axis, (dim, size) in enumerate(zip(model_input.dims or (), self.shapes[name], strict=False)):
                    if not (batch and batch.index_by_input.get(name) == axis):
                        candidates.append(((not isinstance(dim, int), size > 1, similarity, -axis), size))
        return max(candidates)[1] if candidates else 1

    def _infer_reshape_target(self, model_input: ModelInput, rank: int) -> Shape:
        """Return the declared output shape of the Reshape, else its input's shape, else a flattened shape."""
        uses = self.usages[model_input.name].uses
        node = next(node for node, index in uses if (node.op_type, index) == ("Reshape", 1))
        declared = tuple(dim for dim in get_interface_dims(node.outputs[0]) or () if isinstance(dim, int))
        input_shape = self.shapes.get(node.inputs[0].name or "", ()) if node.inputs[0] else ()
        return next((shape for shape in (declared, input_shape) if len(shape) == rank), (*[1] * (rank - 1), -1))
