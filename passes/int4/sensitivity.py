"""Measure the output error that each weight causes alone at 4 bits, in one pass over the model.

At each weight, a copy of the unperturbed run gets that weight's rounding error, and joins the runs that go through
the remaining segments. So a trial costs only the layers after its weight, and no segment is loaded twice.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ..context import Context, Tensors
from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.lazy_tensors import Array
from .feeds import select_unpadded_rows
from .rounding import QuantizedWeight
from .segments import SegmentRunner, create_run_state
from .traces import Trace
from .weights import Weight, get_activation, is_lookup

_MAC_BUDGET, _MIN_ROW_BUDGET = 1.5e11, 4608
"""Bound the rows of all trials together. A trial runs half of the layers on average."""
_MIN_PROBE_ROWS, _MAX_PROBE_ROWS = 64, 1024
_MAX_STATE_ELEMENTS = 64 << 20
_MIN_TRIAL_COUNT = 16

type WeightGroup = tuple[Weight, ...]


def compute_probe_row_count(weights: Sequence[Weight]) -> int:
    return int(np.clip(_compute_row_budget(weights) / len(weights), _MIN_PROBE_ROWS, _MAX_PROBE_ROWS))


def _compute_row_budget(weights: Sequence[Weight]) -> float:
    macs_per_row = max(sum(weight.tensor.size * len(weight.products) for weight in weights), 1)
    widest = max(weight.channel_count for weight in weights)
    return min(max(_MAC_BUDGET / macs_per_row, _MIN_ROW_BUDGET), _MAX_STATE_ELEMENTS / widest)


def measure_sensitivities(
    quantized: Mapping[Weight, QuantizedWeight], traces: Sequence[Trace], row_count: int, context: Context
) -> dict[Weight, float]:
    """Return errors that add up approximately. A weight that the feeds do not reach gets the median."""
    groups = _group_weights(list(quantized), row_count)
    errors: dict[Weight, float] = defaultdict(float)
    for trace in traces:
        for group, error in _run_trials(trace, groups, quantized, context).items():
            for weight in group:
                errors[weight] += error / len(group)
    finite_errors = [error for error in errors.values() if np.isfinite(error)] or [1.0]
    default, ceiling = statistics.median(finite_errors), 1e3 * max(finite_errors)
    return {
        weight: float(np.nan_to_num(errors.get(weight, default), nan=ceiling, posinf=ceiling)) for weight in quantized
    }


def _group_weights(weights: Sequence[Weight], row_count: int) -> list[WeightGroup]:
    """One trial per weight if the budget allows, and otherwise one per run of weights of the same role."""
    trial_count = max(round(_compute_row_budget(weights) / row_count), _MIN_TRIAL_COUNT)
    roles = defaultdict(list)
    for weight in weights:
        name_without_indices = "".join(character for character in weight.name if not character.isdigit())
        roles[name_without_indices, weight.channel_count, weight.output_count].append(weight)
    size = -(-len(weights) // trial_count)
    return [group for role in roles.values() for group in itertools.batched(role, size, strict=False)]


def _run_trials(
    trace: Trace, groups: Sequence[WeightGroup], quantized: Mapping[Weight, QuantizedWeight], context: Context
) -> dict[WeightGroup, float]:
    model, feed_count = trace.model, len(trace.feeds)
    owners = {node.name: (group, weight) for group in groups for weight in group for node in weight.consumers}
    nodes = [node for node in model.graph if node.name in owners]
    names = traversal.NameGenerator(model)
    offsets = {node: _add_offset_input(model, names, node, owners[node.name][1].tensor.dtype) for node in nodes}
    outputs, measure_error = _select_outputs(model, list(quantized))
    steps = [(value, list(consumers)) for value, consumers in itertools.groupby(nodes, get_activation)]
    states = [create_run_state(model, feed) for feed in trace.feeds]
    runner = SegmentRunner(model, states, [*(value for value, _ in steps), *outputs], context)
    first_indices: dict[WeightGroup, int] = {}
    for step_index, (value, consumers) in enumerate(steps):
        context.set_status(f"int4: measuring sensitivity, layer {step_index + 1} of {len(steps)}")
        activations = [tensor for _, (tensor,) in runner.compute_values([value])]
        for node in consumers:
            group, weight = owners[node.name]
            if group not in first_indices:
                first_indices[group] = len(states)
                states += [dict(state) for state in states[:feed_count]]
                activations += activations[:feed_count]
            zero, trial = (
                np.zeros((), weight.tensor.dtype.numpy()),
                slice(first_indices[group], first_indices[group] + feed_count),
            )
            for state in states:
                state[offsets[node]] = zero
            for state, offset in zip(
                states[trial], _compute_offsets(node, quantized[weight], activations[trial]), strict=True
            ):
                state[offsets[node]] = offset.astype(zero.dtype, copy=False)
    results = (tensors for _, tensors in runner.compute_values(outputs))
    references = [measure_error(tensors, feed) for feed, tensors in zip(trace.feeds, results, strict=False)]
    with np.errstate(all="ignore"):
        errors = [measure(tensors) for tensors, measure in zip(results, itertools.cycle(references))]
    return {group: sum(errors[index - feed_count : index]) for group, index in first_indices.items()}


def _add_offset_input(model: ir.Model, names: traversal.NameGenerator, node: ir.Node, dtype: ir.DataType) -> ir.Value:
    """Add a new value to the output of `node`, and return it for the states to supply."""
    offset = ir.Value(name=names.create_unique_name(f"{node.name}/offset"), type=ir.TensorType(dtype))
    model.graph.inputs.append(offset)
    builder, output = NodeBuilder(names, model.opset_imports[""], node.name), node.outputs[0]
    total = builder.add_node("Add", offset, offset)
    total.outputs[0].type = ir.TensorType(dtype)
    output.replace_all_uses_with(total.outputs[0], replace_graph_outputs=True)
    total.replace_input_with(0, output)
    output.name, total.outputs[0].name = total.outputs[0].name, output.name
    builder.insert_nodes(node)
    return offset


def _compute_offsets(node: ir.Node, quantized: QuantizedWeight, activations: Sequence[Array]) -> list[Array]:
    """Return the change in the output of `node` that rounding its weight causes, for each of `activations`."""
    if not is_lookup(node):
        alpha = node.attributes.get_float("alpha", 1.0)
        parts = [[alpha * (tensor @ errors) for tensor in activations] for errors in quantized.iter_errors()]
        return [np.concatenate(each, axis=-1) for each in zip(*parts, strict=True)]
    weight, start = quantized.weight, 0
    offsets = [np.zeros((*indices.shape, weight.channel_count), np.float32) for indices in activations]
    for errors in quantized.iter_errors():
        for offset, indices in zip(offsets, activations, strict=True):
            local_indices = np.asarray(indices % weight.output_count - start)
            is_in_chunk = (local_indices >= 0) & (local_indices < errors.shape[1])
            offset[is_in_chunk] = errors.T[local_indices[is_in_chunk]]
        start += errors.shape[1]
    return offsets


type _ErrorFunction = Callable[[Sequence[Array]], float]


def _select_outputs(
    model: ir.Model, weights: Sequence[Weight]
) -> tuple[list[ir.Value], Callable[[Sequence[Array], Tensors], _ErrorFunction]]:
    """Return the outputs to compare, and a function from their unperturbed values to the error function."""
    tensors = [value for value in model.graph.outputs if isinstance(value.type, ir.TensorType)]
    floats = [value for value in tensors if value.dtype and value.dtype.is_floating_point()] or tensors
    vocabulary_sizes = {weight.output_count for weight in weights if weight.is_table}
    for value in floats:
        sizes = traversal.get_static_sizes(value) or [None]
        if len(sizes) != 2 and (value.name == "logits" or (len(sizes) == 3 and sizes[-1] in vocabulary_sizes)):
            return [value], _create_kl_function
    return [value for value in floats if not (value.name or "").startswith("present")], _create_squared_error_function


def _create_kl_function(references: Sequence[Array], feed: Tensors) -> _ErrorFunction:
    """To second order, the KL divergence is half the variance of the change in logits under the reference's softmax."""
    logits = select_unpadded_rows(references[0], feed).astype(np.float32)
    probabilities = np.exp(logits - logits.max(-1, keepdims=True))
    probabilities /= probabilities.sum(-1, keepdims=True)

    def measure_error(tensors: Sequence[Array]) -> float:
        changes = np.where(probabilities > 0, select_unpadded_rows(tensors[0], feed) - logits, 0)
        changes -= np.vecdot(probabilities, changes)[:, None]
        return float(np.vecdot(probabilities, np.square(changes, out=changes)).sum() / 2)

    return measure_error


def _create_squared_error_function(references: Sequence[Array], feed: Tensors) -> _ErrorFunction:
    def measure_output(reference: Array, tensor: Array) -> float:
        if reference.shape != tensor.shape or not reference.size:
            return float(reference.shape != tensor.shape)
        expected, actual = (
            select_unpadded_rows(np.atleast_2d(each), feed).astype(np.float64) for each in (reference, tensor)
        )
        is_finite = np.isfinite(expected)
        return float(
            np.square(actual - expected).sum(where=is_finite) / (np.square(expected).sum(where=is_finite) or 1)
        )

    return lambda tensors: sum(map(measure_output, references, tensors, strict=True))
