"""Statistics of a model's intermediate tensors, reduced inside the graph so that no activation is kept."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import lazy_tensors, operators, probe_builder, probes, traversal

from ..runtime.session import Session

SessionOpener = Callable[[ir.Model], Session]

_SAMPLE_COUNT = 2048


@dataclass(frozen=True)
class ActivationStatistics:
    """The extrema of a tensor, and a sample of its elements whose indices depend only on `size`."""

    size: float
    has_nan: bool
    minimum: float
    maximum: float
    sample: lazy_tensors.Array


def collect_activation_statistics(
    model: ir.Model, names: Collection[str], opener: SessionOpener, feeds: Sequence[Mapping[str, Any]]
) -> list[dict[str, ActivationStatistics]]:
    """Return, for each of `feeds`, the statistics of the main-graph values in `names`. `model` is modified."""
    output_names = _add_probes(model, names)
    if not output_names:
        return [{} for _ in feeds]
    with closing(opener(model)) as session:
        runs = [session.run(feed, list(dict.fromkeys(output_names.values()))) for feed in feeds]
    return [{name: _unpack_statistics(run[output]) for name, output in output_names.items()} for run in runs]


def _unpack_statistics(packed: lazy_tensors.Array) -> ActivationStatistics:
    size, magnitude, low, high = map(float, packed[:4])
    return ActivationStatistics(size, bool(np.isnan(magnitude)), low, high, packed[4:])


def _add_probes(model: ir.Model, names: Collection[str]) -> dict[str, str]:
    """Add an output with the packed statistics of each value in `names`, and return its name by value name."""
    # Stratified sampling, because a fixed stride could select a single channel.
    fractions = (np.arange(_SAMPLE_COUNT) + np.random.default_rng(0).uniform(0, 0.99, _SAMPLE_COUNT)) / _SAMPLE_COUNT

    @cache
    def create_constants(builder: probe_builder.ProbeBuilder) -> list[ir.Value]:
        to_value = builder.to_value
        return [to_value(fractions.astype(np.float32)), to_value([-1]), to_value(np.zeros(1, np.float32))]

    def pack_statistics(builder: probe_builder.ProbeBuilder, value: ir.Value) -> ir.Value:
        add_op, (positions, flat_shape, padding) = builder.add_op, create_constants(builder)
        fp32_value = value if value.dtype == ir.DataType.FLOAT else builder.add_cast(value, ir.DataType.FLOAT)
        # The padding gives an empty tensor an element to sample.
        flat = add_op("Concat", add_op("Reshape", fp32_value, flat_shape), padding, axis=0)
        size = builder.add_cast(add_op("Shape", flat), ir.DataType.FLOAT)
        sample = add_op("Gather", flat, builder.add_cast(add_op("Mul", positions, size), ir.DataType.INT64))
        extremes = [add_op(op_type, flat) for op_type in ("ReduceL1", "ReduceMin", "ReduceMax")]
        packed = add_op("Concat", size, *extremes, sample, axis=0)
        packed.dtype, packed.shape = ir.DataType.FLOAT, ir.Shape([4 + _SAMPLE_COUNT])
        return packed

    reductions: dict[ir.Value | None, probes.Reduction] = {}
    for value in (value for node in model.graph for value in node.outputs if value.name in names):
        reductions[value] = reductions.get(_find_identical_input(value)) or probes.Reduction(value, pack_statistics)
    output_names = probes.ProbeModel(model, reductions.values(), in_place=True).reduction_names
    return {value.name or "": output_names[reduction] for value, reduction in reductions.items() if value}


def _find_identical_input(value: ir.Value) -> ir.Value | None:
    """Return the input that has the same elements as `value` in the same order, if there is one."""
    node = value.producer()
    source = node.inputs[0] if node is not None and node.inputs else None
    preserves_elements = traversal.is_op(node, "Cast", "Identity", *operators.RESHAPE_OPS)
    return source if preserves_elements and source is not None and source.dtype == value.dtype else None
