"""Save inputs and results as a test case for `onnx_test_runner`, and as NumPy archives."""

import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from burnish.passes import lazy_tensors, traversal

from ..models.writer import write_model
from ..support.errors import OutputError

RELATIVE_TOLERANCE = 1e-3
"""The runner's own default, and about one step of fp16."""
MIN_ABSOLUTE_TOLERANCE = 1e-5
TOLERANCE_MARGIN = 2
"""Another machine or provider rounds differently, so it may use up to twice the difference that was seen here."""

ValueContents = list[tuple[ir.Value, Any]]
"""A model's inputs or outputs in order, each with its array, its list of arrays, or None."""


@dataclass(frozen=True)
class SavedTestCase:
    """One feed and both models' results for it, each by name."""

    feed: Mapping[str, Any]
    expected: Mapping[str, Any]
    """The baseline's outputs."""
    actual: Mapping[str, Any]
    """The candidate's outputs."""


def write_test_case(directory: Path, model: ir.Model, cases: Iterable[SavedTestCase], limit_ratio: float = 0.0) -> None:
    """Write `test_case/` for the candidate `model`, and beside it `saved_outputs/`, one case at a time.

    `limit_ratio` is the measured error as a multiple of the tightest limit. Above 1, the test case must fail.
    """
    test_case, archives = directory / "test_case", directory / "saved_outputs"
    test_case.mkdir(parents=True)
    write_model(model, test_case / "model.onnx")
    max_difference = 0.0
    for case_index, case in enumerate(cases):
        # The runner counts inputs without those that have a default, so overridden ones come last.
        overridden = [value for value in model.graph.inputs if value.is_initializer() and value.name in case.feed]
        feed = _cast_contents(case.feed, [*traversal.get_required_graph_inputs(model.graph), *overridden])
        expected = _cast_contents(case.expected, model.graph.outputs)
        actual = _cast_contents(case.actual, model.graph.outputs)
        data_set = test_case / f"test_data_set_{case_index}"
        data_set.mkdir()
        groups = ("input", "inputs", feed), ("output", "expected", expected), ("actual_output", "actual", actual)
        for prefix, kind, entries in groups:
            for index, (value, content) in enumerate(entries):
                (data_set / f"{prefix}_{index}.pb").write_bytes(_create_proto(value, content).SerializeToString())
            _write_archive(archives / kind / f"{case_index:06}.npz", _flatten_arrays(entries))
        max_difference = max(max_difference, _compute_max_difference(expected, actual))
    (test_case / "config.txt").write_text(_format_config(max_difference, limit_ratio), encoding="ascii")


def _cast_contents(contents: Mapping[str, Any], values: Sequence[ir.Value]) -> ValueContents:
    return [(value, _cast_content(contents.get(value.name or ""), value.type, value)) for value in values]


def _cast_content(content: Any, declared_type: ir.TypeProtocol | None, value: ir.Value) -> Any:
    if isinstance(declared_type, ir.OptionalType):
        return None if content is None else _cast_content(content, declared_type.elem_type, value)
    if isinstance(declared_type, ir.SequenceType):
        return [_cast_content(item, declared_type.elem_type, value) for item in content]
    array = np.asarray(content)
    if array.dtype == object and not all(isinstance(item, str | bytes) for item in array.flat):
        raise OutputError(
            f"{value.name!r} is not a tensor or a sequence of tensors, so a test case cannot hold it. "
            "Run without saving outputs.",
            "unsupported_type",
        )
    if declared_type is None or declared_type.dtype is None:
        return array
    if declared_type.dtype == ir.DataType.STRING:
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in array.flat]
        return np.array(texts, object).reshape(array.shape)
    # A baseline value beyond fp16's range becomes the infinity that an fp16 output would hold.
    with np.errstate(over="ignore"):
        return array.astype(declared_type.dtype.numpy(), copy=False)


def _create_proto(value: ir.Value, content: Any) -> onnx.TensorProto | onnx.SequenceProto | onnx.OptionalProto:
    if isinstance(value.type, ir.OptionalType):
        is_sequence = isinstance(value.type.elem_type, ir.SequenceType)
        kind = onnx.OptionalProto.SEQUENCE if is_sequence else onnx.OptionalProto.TENSOR
        return numpy_helper.from_optional(content, value.name, kind)
    if isinstance(value.type, ir.SequenceType):
        return numpy_helper.from_list(content, value.name, onnx.SequenceProto.TENSOR)
    return numpy_helper.from_array(content, value.name)


def _flatten_arrays(entries: ValueContents) -> dict[str, lazy_tensors.Array]:
    """The items of a sequence are named `<name>.0`, `<name>.1` and so on."""
    arrays: dict[str, lazy_tensors.Array] = {}
    for value, content in entries:
        if isinstance(content, list):
            arrays.update((f"{value.name}.{index}", item) for index, item in enumerate(content))
        elif content is not None:
            arrays[value.name or ""] = content
    return arrays


def _write_archive(path: Path, arrays: Mapping[str, lazy_tensors.Array]) -> None:
    # `np.savez` takes names as keyword arguments, and so would refuse a tensor called "file".
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _to_native_dtype(array), allow_pickle=False)


def _to_native_dtype(array: lazy_tensors.Array) -> lazy_tensors.Array:
    """The same values in a type that NumPy can load by itself. float32 holds every bfloat16, float8 and int4."""
    if array.dtype == object:
        return array.astype(str)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _compute_max_difference(expected_outputs: ValueContents, actual_outputs: ValueContents) -> float:
    """Return the largest difference between finite floats. No tolerance accepts any other kind of mismatch."""
    max_difference, actual_arrays = 0.0, _flatten_arrays(actual_outputs)
    for name, expected in _flatten_arrays(expected_outputs).items():
        actual = actual_arrays.get(name)
        if actual is not None and actual.shape == expected.shape and "float" in expected.dtype.name:
            finite = np.isfinite(expected) & np.isfinite(actual)
            difference = actual[finite].astype(np.float64) - expected[finite].astype(np.float64)
            max_difference = max(max_difference, float(np.abs(difference).max(initial=0)))
    return max_difference


def _format_config(max_difference: float, limit_ratio: float) -> str:
    """The tolerance is at most the difference at which the error would reach its limit."""
    if limit_ratio <= 1:
        absolute = max(MIN_ABSOLUTE_TOLERANCE, max_difference / max(limit_ratio, 1 / TOLERANCE_MARGIN))
        relative, rounding = RELATIVE_TOLERANCE, ROUND_CEILING
    else:
        absolute, relative, rounding = max_difference / limit_ratio, 0.0, ROUND_FLOOR
    rounded = Context(prec=2, rounding=rounding).create_decimal(repr(absolute))
    return f"per_sample_tolerance: {float(rounded)}\nrelative_per_sample_tolerance: {relative}\n"
