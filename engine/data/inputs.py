"""A model's input signature, and the validation and conversion of feeds."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import base, lazy_tensors

from ..support.errors import DataError

Array = lazy_tensors.Array
Shape = tuple[int, ...]
Dim = int | str | None
"""A fixed size, the name of a dynamic axis, or None for a dynamic axis with no name."""

_UNNAMED_DIMS = (None, "", "?", "None", "-1")


def get_interface_dims(value: ir.Value) -> tuple[Dim, ...] | None:
    if value.shape is None:
        return None
    sizes = (dim if isinstance(dim, int) else dim.value for dim in value.shape)
    return tuple(None if size in _UNNAMED_DIMS or (isinstance(size, int) and size < 0) else size for size in sizes)


def format_dims(dims: Iterable[Dim]) -> str:
    return f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"


@dataclass(frozen=True)
class ModelInput:
    """One input. The type and dims of a sequence are those of its elements."""

    value: ir.Value
    name: str
    dtype: ir.DataType
    dims: tuple[Dim, ...] | None
    is_sequence: bool
    required: bool

    @classmethod
    def from_value(cls, value: ir.Value, rank: int | None) -> ModelInput:
        is_optional = isinstance(value.type, ir.OptionalType)
        inner_type = value.type.elem_type if isinstance(value.type, ir.OptionalType) else value.type
        dtype = value.dtype or ir.DataType.UNDEFINED
        required = not is_optional and not value.is_initializer()
        dims = get_interface_dims(value) if rank is None else (None,) * rank
        return cls(value, value.name or "", dtype, dims, isinstance(inner_type, ir.SequenceType), required)

    def __str__(self) -> str:
        return f"{self.name} {self.type_name}{'' if self.dims is None else format_dims(self.dims)}"

    @property
    def type_name(self) -> str:
        return "string" if self.dtype == ir.DataType.STRING else str(self.dtype.numpy())

    @property
    def rank(self) -> int:
        """The rank, or 0 for a sequence or an unknown shape, which cannot be split."""
        return 0 if self.is_sequence else len(self.dims or ())

    def get_dim(self, axis: int) -> Dim:
        return (self.dims or ())[axis]

    def accepts_shape(self, shape: Sequence[int], *, ignored_axis: int | None = None) -> bool:
        """Whether the input accepts `shape`, disregarding its size along `ignored_axis`."""
        if self.dims is None or len(shape) != len(self.dims):
            return self.dims is None
        static_axes = (axis for axis, dim in enumerate(self.dims) if isinstance(dim, int))
        return all(axis == ignored_axis or self.dims[axis] == shape[axis] for axis in static_axes)

    def create_shape_error(self, shape: Sequence[int], location: str) -> DataError:
        hint = "Save the data in that shape."
        if self.accepts_shape((1, *shape), ignored_axis=0):
            hint = "Add the batch axis in front."
        elif len(shape) == 4 and self.accepts_shape((shape[0], shape[3], shape[1], shape[2]), ignored_axis=0):
            hint = "Move the channels to axis 1."
        problem = f"has shape {format_dims(shape)}, but the model takes {format_dims(self.dims or ())}"
        return DataError(f"{location}: '{self.name}' {problem}. {hint}", "shape_mismatch")

    def convert_data(self, data: Any, location: str) -> Any:
        """Convert `data` to the input's type. Only value-preserving conversions are allowed."""
        if self.is_sequence:
            if not isinstance(data, list | tuple | np.ndarray):
                raise DataError(f"{location}: '{self.name}' is a sequence input. Give a list of arrays.")
            return [self._convert_tensor(element, location) for element in data]
        return self._convert_tensor(data, location)

    def _convert_tensor(self, data: Any, location: str) -> Array:
        try:
            array = np.asarray(data, order="C")
        except (ValueError, TypeError, RuntimeError) as error:
            raise DataError(f"{location}: '{self.name}' cannot be converted to an array: {error}") from error
        if self.dtype == ir.DataType.STRING:
            return self._convert_to_strings(array, location)
        expected_dtype = self.dtype.numpy()
        if array.dtype == expected_dtype:
            return array
        if array.dtype == np.dtype(f"V{expected_dtype.itemsize}") and expected_dtype.kind == "V":
            return array.view(expected_dtype)  # NumPy saves bfloat16 and float8 as raw bytes.
        # A Python `1` has no type of its own, but an integer array for a float input is usually unscaled pixels.
        untyped = isinstance(data, int | list | tuple)
        source, target = _get_dtype_category(array.dtype), _get_dtype_category(expected_dtype)
        allowed = {(target, target), ("bool", "integer"), ("bool", "float"), ("integer", "bool")}
        if (source, target) not in allowed and not (untyped and (source, target) == ("integer", "float")):
            raise self._create_type_error(array, location)
        with np.errstate(over="ignore"):
            converted = array.astype(expected_dtype)
        invalid = np.isfinite(converted) != np.isfinite(array) if target == "float" else converted != array
        if invalid.any():
            raise DataError(
                f"{location}: '{self.name}' contains {array[invalid].flat[0]}, which {self.type_name} "
                "cannot represent. Check the data's range.",
                "value_out_of_range",
            )
        return converted

    def _convert_to_strings(self, array: Array, location: str) -> Array:
        if array.dtype.kind == "S":
            try:
                array = np.char.decode(array, "utf-8")
            except UnicodeError as error:
                raise DataError(f"{location}: '{self.name}' is not valid UTF-8.", "invalid_encoding") from error
        strings = array.astype(object)
        if not all(isinstance(element, str) for element in strings.flat):
            raise self._create_type_error(array, location)
        return strings

    def _create_type_error(self, array: Array, location: str) -> DataError:
        actual_type = "text" if array.dtype.kind in "SU" else array.dtype
        problem = f"has type {actual_type}, but the model takes {self.type_name}"
        return DataError(f"{location}: '{self.name}' {problem}. Preprocess and convert it.", "type_mismatch")


def _get_dtype_category(dtype: np.dtype[Any]) -> str:
    if "float" in dtype.name:
        return "float"
    return "integer" if "int" in dtype.name else dtype.name.rstrip("0123456789")


class InputSignature:
    """The inputs of one model, by name."""

    def __init__(self, model: ir.Model, ranks: Mapping[str, int] = MappingProxyType({})) -> None:
        """`ranks` are for inputs that declare no shape."""
        self.model = model
        model_inputs = (ModelInput.from_value(value, ranks.get(value.name or "")) for value in model.graph.inputs)
        self.by_name = {item.name: item for item in model_inputs}
        for model_input in self.by_name.values():
            if model_input.dtype == ir.DataType.UNDEFINED:
                raise DataError(f"The model's input '{model_input.name}' has no element type. Export the model again.")
        self.required = [item for item in self.by_name.values() if item.required]

    def select_inputs(self, required: Collection[str], optional: Collection[str]) -> InputSignature:
        """Return the signature of the inputs that data provides, for a task that computes the others itself."""
        selection = copy.copy(self)
        selection.required = [self.by_name[name] for name in required]
        selection.by_name = {
            name: replace(self.by_name[name], required=name in required) for name in (*required, *optional)
        }
        return selection

    def __str__(self) -> str:
        return format_truncated_list([str(item) for item in self.required]) or "no input"

    def get_single_input(self, location: str) -> ModelInput:
        """Return the only required input, for an unnamed array."""
        if len(self.required) != 1:
            raise DataError(f"{location} has one unnamed array for the inputs {self}. Name them.", "unnamed_array")
        return self.required[0]

    def check_known_names(self, names: Iterable[str], location: str) -> None:
        for name in names:
            if name not in self.by_name:
                hint = base.format_suggestion(str(name), self.by_name) or "It has none."
                raise DataError(f"{location}: '{name}' is not an input. Rename or remove it. {hint}", "unknown_input")

    def check_feed_names(self, names: Collection[str], location: str) -> None:
        self.check_known_names(names, location)
        if missing := [str(item) for item in self.required if item.name not in names]:
            raise DataError(f"{location} lacks the input {format_truncated_list(missing)}. Add it.", "missing_input")

    def convert_feed(self, feed: Mapping[str, Any], location: str) -> dict[str, Any]:
        """Return `feed` in the model's order and types. An optional input whose value is None is omitted."""
        self.check_feed_names(feed, location)
        provided = [item for name, item in self.by_name.items() if item.required or feed.get(name) is not None]
        return {item.name: item.convert_data(feed[item.name], location) for item in provided}

    def check_shapes(self, feed: Mapping[str, Any], location: str) -> None:
        for name, array in feed.items():
            model_input = self.by_name[name]
            if not model_input.is_sequence and not model_input.accepts_shape(array.shape):
                raise model_input.create_shape_error(array.shape, location)

    def infer_class_count(self) -> int | None:
        """Return the class count, if exactly one output has the shape [batch, classes]."""
        shapes = [get_interface_dims(value) or () for value in self.model.graph.outputs]
        counts = [dims[1] for dims in shapes if len(dims) >= 2 and set(dims[2:]) <= {1}]
        return counts[0] if len(counts) == 1 and isinstance(counts[0], int) and counts[0] > 1 else None


def format_truncated_list(parts: Sequence[str], max_count: int = 4) -> str:
    shown = ", ".join(parts[:max_count])
    return shown if len(parts) <= max_count else f"{shown} and {len(parts) - max_count} more"
