"""Sizes for the dynamic axes of generated inputs."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property, partial

import onnx_ir as ir

from burnish.passes import axis_expressions, traversal

from ...support.errors import DataError
from ..batch_axis import is_batch_name
from ..batching import DataRequest
from ..cost import PREFERRED_ACTIVATION_BYTES, ShapeInferenceProbe
from ..inputs import ModelInput, Shape
from .input_dataflow import get_weight_dims, infer_max_sequence_length
from .input_roles import MASK_ROLES, InputRole, InputUsage

SEQUENCE_LENGTHS = (32, 16, 24, 8, 40, 16, 48, 24)
"""The sequence length of each batch. Multiples of 8 survive three stride-2 layers without rounding."""
FRAMES_PER_STEP = 4
AUDIO_SAMPLES_PER_STEP = 512
IMAGE_SIDES = (224, 256, 384, 512, 640, 299, 128, 96, 64, 32, 28)
"""Common image sides. The first that shape inference accepts is used."""
FULL_AUDIO_FRAME_COUNT = 3000
"""Thirty seconds: the only length for speech encoders that add a whole position embedding, such as Whisper."""
VOLUME_SIDE = 32

_USUAL_SIZES = (64, 128, 96, 256, 32, 224, 320, 384, 512, 640, 1024)
_AUDIO_SAMPLE_RATE = 16000
_MAX_CONSTANT_SIZE_COUNT, _MAX_RANK = 24, 8

ShapesByInput = Mapping[str, Shape]


class InputShapeResolver:
    """Gives every input a shape for each batch. Axes that share a name share a size."""

    def __init__(self, usages: Mapping[str, InputUsage], request: DataRequest, explicit_shapes: ShapesByInput) -> None:
        self._usages, self._request, self._explicit_shapes = usages, request, explicit_shapes
        self._inputs = request.inputs.by_name
        self._batch_size = request.resolve_batch_size(request.batch_axis)
        self._divisor = 1

    def reduce_to_budget(self, index: int) -> int | None:
        """Halve the sizes that Burnish chose until each sample of batch `index` fits `PREFERRED_ACTIVATION_BYTES`.

        Return the estimated bytes of that batch's largest activation.
        """
        estimate = self.probe.estimate_largest_activation(self.resolve_shapes(index, {}))
        while estimate and estimate > PREFERRED_ACTIVATION_BYTES * self._batch_size:
            self._divisor *= 2
            shapes = self.resolve_shapes(index, {})
            reduced = self.probe.estimate_largest_activation(shapes)
            if not reduced or reduced >= estimate or not self.probe.accepts_shapes(shapes):
                self._divisor //= 2
                break
            estimate = reduced
        return estimate

    def _reduce_size(self, size: int) -> int:
        """Return `size / divisor`, rounded down to a power of two so that strided layers divide it evenly."""
        return size if self._divisor == 1 else 1 << (max(1, size // self._divisor).bit_length() - 1)

    def resolve_shapes(self, index: int, provided: ShapesByInput) -> dict[str, Shape]:
        """Return the input shapes of batch `index`, consistent with the `provided` shapes."""
        return self._resolve_shapes(index, {**self._explicit_shapes, **provided}, None)

    def _resolve_shapes(self, index: int, provided: ShapesByInput, candidate: int | None) -> dict[str, Shape]:
        """`candidate` overrides the image side or the frame count."""
        shapes, axis_sizes = dict(provided), dict(self._request.axis_sizes)
        for name, shape in provided.items():
            named_sizes = zip(self._inputs[name].dims or (), shape, strict=False)
            for axis_name, length in ((dim, size) for dim, size in named_sizes if isinstance(dim, str)):
                axis_sizes |= axis_expressions.bind_axis_size(axis_name, length, axis_sizes) | {axis_name: length}
        for name in sorted(self._usages, key=self._get_sizing_order):
            if name in shapes:
                continue
            model_input = self._inputs[name]
            if model_input.dims is None and not model_input.is_sequence:
                raise DataError(f"The input '{name}' has no declared shape. Set `data.generate.{name}.shape`.")
            sizes = []
            for axis, dim in enumerate((None,) if model_input.dims is None else model_input.dims):
                if (size := axis_expressions.get_axis_size(dim, axis_sizes)) is None:
                    size = self._choose_axis_size(model_input, axis, index, shapes, candidate)
                    if isinstance(dim, str):
                        axis_sizes |= axis_expressions.bind_axis_size(dim, size, axis_sizes)
                        size = axis_sizes[dim]
                sizes.append(size)
            shapes[name] = tuple(sizes)
        return {name: shapes[name] for name in self._usages}

    def _get_sizing_order(self, name: str) -> tuple[bool, bool]:
        """A mask covers the cache and the new tokens, so it is sized after both. `4*h` is sized before `h`."""
        has_expression = any(map(axis_expressions.parse_axis_expression, self._inputs[name].dims or ()))
        return self._usages[name].role in MASK_ROLES, not has_expression

    def _choose_axis_size(
        self, model_input: ModelInput, axis: int, index: int, shapes: ShapesByInput, candidate: int | None
    ) -> int:
        usage, batch, dims = self._usages[model_input.name], self._request.batch_axis, model_input.dims or (None,)
        name, fallback_size = str(dims[axis] or ""), self._request.fallback_size
        if batch and batch.index_by_input.get(model_input.name) == axis:
            primary_shape = shapes.get(batch.primary_input.name)
            return primary_shape[batch.axis_index] if primary_shape else self._batch_size
        if is_batch_name(name):
            return 1
        if required_size := _infer_size_from_weights(model_input, axis):
            return required_size
        if usage.role is InputRole.KV_CACHE and axis == find_cache_axis(model_input):
            return 0
        if model_input.rank >= 4 and usage.role is InputRole.SIGNAL:
            if re.search("channel|^c$", name, re.IGNORECASE) or (axis == 1 and not isinstance(dims[-1], int)):
                return 3
            if axis and not re.search("seq|time|frame|len", name, re.IGNORECASE):
                return fallback_size or self._reduce_size(
                    VOLUME_SIDE if model_input.rank > 4 else candidate or self._image_side
                )
        image_shape = next((shape for other, shape in shapes.items() if self._is_image(other, shape)), None)
        if image_shape and model_input.rank >= 3 and usage.role in MASK_ROLES and axis >= model_input.rank - 2:
            return image_shape[axis - model_input.rank]
        token_shape = self._find_shape_by_role(InputRole.TOKENS, shapes)
        is_per_token = usage.role in (*MASK_ROLES, InputRole.POSITIONS, InputRole.SEGMENTS)
        if token_shape and axis == model_input.rank - 1 and is_per_token:
            covers_cache = usage.role in MASK_ROLES and "encoder" not in model_input.name
            return token_shape[-1] + (self.get_past_length(shapes) if covers_cache else 0)
        if fallback_size:
            return fallback_size
        length = SEQUENCE_LENGTHS[index % len(SEQUENCE_LENGTHS)]
        if usage.role is InputRole.SIGNAL and axis == model_input.rank - 1 and usage.is_consumed_by("Conv", "STFT"):
            if all(dim == 1 for dim in dims[1:-1]):
                return self._reduce_size(length * AUDIO_SAMPLES_PER_STEP)
            return candidate or (
                FULL_AUDIO_FRAME_COUNT if self._needs_full_frames else self._reduce_size(length * FRAMES_PER_STEP)
            )
        return self._reduce_size(min(length, self._max_sequence_length or length))

    def _find_shape_by_role(self, role: InputRole, shapes: ShapesByInput) -> Shape | None:
        matching = (shapes[name] for name, usage in self._usages.items() if usage.role is role and name in shapes)
        return max(matching, key=len, default=None)

    def _is_image(self, name: str, shape: Shape) -> bool:
        return len(shape) == 4 and name in self._usages and self._usages[name].role is InputRole.SIGNAL

    def get_image_size(self, shapes: ShapesByInput) -> Shape:
        """Return the height and width of the image input in `shapes`."""
        default = (1, 3, IMAGE_SIDES[0], IMAGE_SIDES[0])
        shape = next((shape for name, shape in shapes.items() if self._is_image(name, shape)), default)
        return shape[1:3] if shape[3] in (1, 3) else shape[2:]

    def get_past_length(self, shapes: ShapesByInput) -> int:
        """Return the number of tokens in the KV cache."""
        for name, usage in self._usages.items():
            if usage.role is InputRole.KV_CACHE and (axis := find_cache_axis(self._inputs[name])) is not None:
                return shapes[name][axis]
        return 0

    @cached_property
    def _max_sequence_length(self) -> int | None:
        tables = [usage.table_size for usage in self._usages.values() if usage.role is InputRole.POSITIONS]
        return min(filter(None, [*tables, infer_max_sequence_length(self._request.inputs.model)]), default=None)

    @cached_property
    def _image_side(self) -> int:
        return self._find_accepted_size(IMAGE_SIDES) or IMAGE_SIDES[0]

    @cached_property
    def _needs_full_frames(self) -> bool:
        frame_counts = (SEQUENCE_LENGTHS[0] * FRAMES_PER_STEP, FULL_AUDIO_FRAME_COUNT)
        return self._find_accepted_size(frame_counts) == FULL_AUDIO_FRAME_COUNT

    def _find_accepted_size(self, sizes: Iterable[int]) -> int | None:
        """Return the first of `sizes` at which shape inference finds no conflict."""
        resolve_shapes = partial(self._resolve_shapes, 0, self._explicit_shapes)
        return next((size for size in sizes if self.probe.accepts_shapes(resolve_shapes(size))), None)

    @cached_property
    def probe(self) -> ShapeInferenceProbe:
        return ShapeInferenceProbe(self._request.inputs.model)


def list_fallback_sizes(model: ir.Model) -> list[int]:
    """Return sizes to try if the model fails at those first chosen: usual ones, then those that its constants have."""
    constant_sizes: Counter[int] = Counter()
    for node in traversal.iter_nodes(model.graph):
        for tensor in filter(None, map(traversal.get_constant, node.inputs)):
            is_shape = tensor.dtype == ir.DataType.INT64 and tensor.size <= _MAX_RANK
            constant_sizes.update(map(int, tensor.numpy().flat if is_shape else tensor.shape.numpy()))
    sizes = [size for size, _ in constant_sizes.most_common() if 1 < size <= FULL_AUDIO_FRAME_COUNT]
    return list(dict.fromkeys([*_USUAL_SIZES, *sizes[:_MAX_CONSTANT_SIZE_COUNT], _AUDIO_SAMPLE_RATE, 1]))


def find_cache_axis(model_input: ModelInput) -> int | None:
    """Return the axis along which a KV cache grows, or None for a cross-attention cache."""
    dims = model_input.dims or ()
    for axis, dim in enumerate(dims):
        if "past" in str(dim).lower():
            return axis
    for node, _ in model_input.value.uses():
        if traversal.is_op(node, "Concat"):
            return node.attributes.get_int("axis", 0) % len(dims)
        if "Attention" in node.op_type:
            return len(dims) - 2
    return None


def _infer_size_from_weights(model_input: ModelInput, axis: int) -> int | None:
    """Return the size that a weight imposes on the dynamic `axis`, if any."""
    for node, index in model_input.value.uses():
        weight = get_weight_dims(node.inputs[1]) if index == 0 and len(node.inputs) > 1 else ()
        size, group = None, 1
        if len(weight) < 2:
            continue
        if node.op_type == "Conv" and axis == 1:
            size, group = weight[1], node.attributes.get_int("group", 1)
        elif node.op_type == "ConvTranspose" and axis == 1:
            size = weight[0]
        elif node.op_type in ("MatMul", "Gemm") and axis == model_input.rank - 1:
            size = weight[-1 if node.attributes.get_int("transB", 0) else -2]
        if isinstance(size, int):
            return size * group
    return None
