"""Stream the calibration feeds through the model, and quantize each weight as soon as its Hessian is complete."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ..context import Context
from ..graph.lazy_tensors import Array
from ..quantization.gptq import GptqQuantizer
from ..quantization.scaling import search_channel_scales
from .feeds import select_unpadded_rows
from .input_scaling import find_gain_inputs
from .rounding import QuantizedWeight, round_with_search
from .scheme import WeightOnlyScheme
from .segments import SegmentRunner, create_run_state
from .traces import Trace
from .weights import Weight, get_activation

_ROWS_PER_PRODUCT = 4096
_SHRINKAGE, _TABLE_SHRINKAGE = 1.25, 3.0
"""GPTQ's compensation moves a tied table's rows, which its lookups read directly, so it is damped more."""
_SCALING_SAMPLE_OUTPUTS = 128
_MIN_FOLDED_ERROR_REDUCTION, _MIN_UNFOLDED_ERROR_REDUCTION = 1.03, 1.5
"""Scales that fold into a normalization's gain are free. Others cost a Mul node, so they must save more."""


@dataclass(eq=False)
class _InputGroup:
    """Weights that multiply the same activations, such as Q, K and V, with the sum of their outer products."""

    weights: list[Weight] = field(default_factory=list)
    hessian: Array | None = None
    row_count: int = 0
    _pending_rows: list[Array] = field(default_factory=list)

    def add_rows(self, rows: Array) -> None:
        self._pending_rows.append(rows)
        if sum(map(len, self._pending_rows)) >= _ROWS_PER_PRODUCT:
            self.flush_rows()

    def flush_rows(self) -> None:
        if self._pending_rows:
            rows, self._pending_rows = np.concatenate(self._pending_rows, dtype=np.float32), []
            with np.errstate(over="ignore", invalid="ignore"):
                product = rows.T @ rows
                self.hessian = product if self.hessian is None else np.add(self.hessian, product, out=product)
            self.row_count += len(rows)


def calibrate_weights(
    weights: Sequence[Weight], traces: Sequence[Trace], scheme: WeightOnlyScheme, context: Context
) -> dict[Weight, QuantizedWeight]:
    """Quantize to 4 bits with GPTQ. Omit weights whose inputs were not observed, all 0, or not finite."""
    groups: dict[frozenset[ir.Value], _InputGroup] = defaultdict(_InputGroup)
    for weight in weights:
        if weight.products:
            groups[frozenset(map(get_activation, weight.products))].weights.append(weight)
    steps = [step for trace in traces for step in _plan_steps(trace, list(groups.values()), context)]
    # The branches of a merged decoder share their weights. Advancing them together keeps few Hessians incomplete.
    steps.sort(key=lambda step: step[0])
    remaining_counts = Counter(group for _, group, _ in steps)
    quantized: dict[Weight, QuantizedWeight] = {}
    for _, group, batches in steps:
        context.set_status(f"int4: calibrating weight {len(quantized) + 1} of {len(weights)}")
        for rows in batches:
            group.add_rows(rows)
        remaining_counts[group] -= 1
        if not remaining_counts[group]:
            quantized |= _quantize_group(group, scheme)
    return quantized


def _plan_steps(
    trace: Trace, groups: Sequence[_InputGroup], context: Context
) -> list[tuple[float, _InputGroup, Iterator[Array]]]:
    """Return each layer input of `trace` in graph order: its relative depth, its group, and its lazy rows."""
    by_name = {node.name: group for group in groups for node in group.weights[0].products}
    inputs = dict.fromkeys(
        (by_name[node.name], get_activation(node)) for node in trace.model.graph if node.name in by_name
    )
    states = [create_run_state(trace.model, feed) for feed in trace.feeds]
    runner = SegmentRunner(trace.model, states, [value for _, value in inputs], context)

    def iter_rows(value: ir.Value) -> Iterator[Array]:
        for (_, (tensor,)), feed in zip(runner.compute_values([value]), trace.feeds, strict=True):
            yield select_unpadded_rows(tensor, feed)

    return [(index / len(inputs), group, iter_rows(value)) for index, (group, value) in enumerate(inputs)]


def _quantize_group(group: _InputGroup, scheme: WeightOnlyScheme) -> dict[Weight, QuantizedWeight]:
    group.flush_rows()
    hessian, group.hessian = group.hessian, None
    if hessian is None or not np.isfinite(squares := np.diag(hessian)).all() or not squares.any():
        return {}
    # A few channels of a language model are 1000 times larger than the others, and would dominate the mean.
    typical_square = float(np.median(squares[squares > 0]))
    shrinkage = _TABLE_SHRINKAGE if any(weight.is_table for weight in group.weights) else _SHRINKAGE
    gptq = GptqQuantizer(hessian, group.row_count, shrinkage=shrinkage, typical_square=typical_square)
    del hessian, squares
    channel_scales = _select_channel_scales(group.weights, gptq, scheme)
    if channel_scales is not None:
        gptq.divide_inputs(channel_scales)
    return {
        weight: round_with_search(weight, scheme.get_format(weight, 4), gptq, channel_scales)
        for weight in group.weights
    }


def _select_channel_scales(weights: Sequence[Weight], gptq: GptqQuantizer, scheme: WeightOnlyScheme) -> Array | None:
    """Tables are not scaled, because their lookups need the original. Nor are fp16 layers, which could overflow."""
    if any(weight.is_table or weight.tensor.dtype != ir.DataType.FLOAT for weight in weights):
        return None
    samples = [weight.read_matrix()[:, :: max(weight.output_count // _SCALING_SAMPLE_OUTPUTS, 1)] for weight in weights]
    sample = np.ascontiguousarray(np.concatenate(samples, axis=1))
    error_weights = gptq.error_weights / gptq.error_weights.mean()
    scales, error_reduction = search_channel_scales(sample, error_weights, scheme.get_format(weights[0], 4))
    products = [node for weight in weights for node in weight.products]
    is_foldable = all(find_gain_inputs(value, products, len(scales)) for value in set(map(get_activation, products)))
    min_reduction = _MIN_FOLDED_ERROR_REDUCTION if is_foldable else _MIN_UNFOLDED_ERROR_REDUCTION
    return scales if error_reduction >= min_reduction else None
