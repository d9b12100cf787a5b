"""Where a candidate's error starts: its tensors against the baseline's, layer by layer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from burnish.passes import inference, inlining, lazy_tensors, probe_builder, traversal

from ..results.divergence import Divergence, LayerDivergence
from .activation_statistics import ActivationStatistics, SessionOpener, collect_activation_statistics

_MASK_THRESHOLD = -1e8
"""A number this low stands for minus infinity, as float32's minimum does in an attention mask."""
_ERROR_JUMP_FACTOR = 10
_ROUNDING_ERROR = 1e-3
"""An error jumps when it is `_ERROR_JUMP_FACTOR` times the larger of this and every error before it."""


@dataclass(frozen=True)
class _NodeOutput:
    """An output of one of a model's own nodes."""

    node: ir.Node
    index: int
    tensor: str

    @property
    def node_key(self) -> tuple[str | None, str, int]:
        return self.node.name, self.node.op_type, self.index


def compute_divergence(
    baseline: ir.Model,
    candidate: ir.Model,
    open_baseline: SessionOpener,
    open_candidate: SessionOpener,
    feeds: Sequence[tuple[Mapping[str, Any], Mapping[str, Any]]],
) -> Divergence:
    """Compare two models that are ready to run, loading each once. A layer's error is its worst over the feeds."""
    baseline, candidate = inlining.create_inlined_copy(baseline), inlining.create_inlined_copy(candidate)
    node_outputs = list(_iter_float_outputs(candidate))
    matches = _match_outputs(node_outputs, list(_iter_float_outputs(baseline)))
    expected = collect_activation_statistics(
        baseline, set(matches.values()), open_baseline, [feed for feed, _ in feeds]
    )
    actual = collect_activation_statistics(
        candidate, {node_output.tensor for node_output in node_outputs}, open_candidate, [feed for _, feed in feeds]
    )

    layers, overflows = [], []
    for node_output in node_outputs:
        pairs = [
            (reference.get(matches.get(node_output.tensor, "")), run[node_output.tensor], run)
            for reference, run in zip(expected, actual, strict=True)
        ]
        errors = [
            _compute_relative_error(old, new) for old, new, _ in pairs if old is not None and old.size == new.size
        ]
        non_finite_kinds = [_find_new_non_finite_kinds(node_output, *pair) for pair in pairs]
        name = inlining.get_caller_name(node_output.node) or node_output.node.name or ""
        layers.append(
            LayerDivergence(
                name, node_output.node.op_type, node_output.tensor, max(errors, default=None), any(non_finite_kinds)
            )
        )
        if any(non_finite_kind - {"mask"} for non_finite_kind in non_finite_kinds):
            overflows.append(layers[-1])
    return Divergence(tuple(layers), next(iter(overflows), None), _find_first_error_jump(layers))


def _iter_float_outputs(model: ir.Model) -> Iterator[_NodeOutput]:
    """The float tensors that the main graph computes."""
    inference.annotate_model(model)
    values = {value.name: value for node in model.graph for value in node.outputs}
    for node in model.graph:
        if probe_builder.is_helper_node(node) or traversal.is_op(node, "Constant"):
            continue
        for index, name in enumerate(probe_builder.get_result_names(node)):
            value_type = values[name].type if name else None
            if isinstance(value_type, ir.TensorType) and value_type.dtype.is_floating_point():
                yield _NodeOutput(node, index, name)


def _match_outputs(node_outputs: Sequence[_NodeOutput], references: Sequence[_NodeOutput]) -> dict[str, str]:
    """The baseline's name for each tensor. Converters that rename values mostly keep the names of nodes."""
    names = {node_output.tensor for node_output in references}
    tensors_by_key = {node_output.node_key: node_output.tensor for node_output in references}
    return {
        node_output.tensor: node_output.tensor if node_output.tensor in names else tensors_by_key[node_output.node_key]
        for node_output in node_outputs
        if node_output.tensor in names
        or (node_output.node_key in tensors_by_key and traversal.RESCALED_SUFFIX not in node_output.tensor)
    }


def _compute_relative_error(expected: ActivationStatistics, actual: ActivationStatistics) -> float:
    usable = np.isfinite(expected.sample) & np.isfinite(actual.sample) & (expected.sample > _MASK_THRESHOLD)
    old, new = (statistics.sample[usable].astype(np.float64) for statistics in (expected, actual))
    # Against a baseline of zeros, any other result is wholly wrong.
    scale = np.linalg.norm(old) or np.linalg.norm(new)
    return float(np.linalg.norm(new - old) / scale) if scale else 0.0


def _find_non_finite_kinds(statistics: ActivationStatistics) -> set[str]:
    flags = {"nan": statistics.has_nan, "inf": statistics.maximum == math.inf, "-inf": statistics.minimum == -math.inf}
    return {non_finite_kind for non_finite_kind, present in flags.items() if present}


def _find_new_non_finite_kinds(
    node_output: _NodeOutput,
    expected: ActivationStatistics | None,
    actual: ActivationStatistics,
    run: Mapping[str, ActivationStatistics],
) -> set[str]:
    """What the tensor holds that the baseline's does not. One with no match is held against its own inputs."""
    non_finite_kinds = _find_non_finite_kinds(actual)
    if not non_finite_kinds:
        return non_finite_kinds
    before = [expected] if expected is not None else list(_iter_input_statistics(node_output.node, run))
    non_finite_kinds = non_finite_kinds.difference(*map(_find_non_finite_kinds, before))
    if "-inf" in non_finite_kinds and any(statistics.minimum <= _MASK_THRESHOLD for statistics in before):
        return non_finite_kinds - {"-inf"} | {"mask"}
    return non_finite_kinds


def _iter_input_statistics(node: ir.Node, run: Mapping[str, ActivationStatistics]) -> Iterator[ActivationStatistics]:
    for value in node.inputs:
        producer = None if value is None or value.name in run else value.producer()
        if producer is not None and probe_builder.is_helper_node(producer) and traversal.is_op(producer, "Cast"):
            value = producer.inputs[0]
        if value is not None and value.name and value.name in run:
            yield run[value.name]
        elif (tensor := traversal.get_constant(value)) is not None and tensor.dtype.is_floating_point():
            # Only a mask is looked for: a constant that has overflowed must still be reported.
            low = min((float(block.min()) for block in lazy_tensors.iter_blocks(tensor)), default=0.0)
            yield ActivationStatistics(tensor.size, False, max(low, _MASK_THRESHOLD), 0.0, np.zeros(0))


def _find_first_error_jump(layers: Sequence[LayerDivergence]) -> LayerDivergence | None:
    max_error = _ROUNDING_ERROR
    for layer in layers:
        if layer.relative_error is not None:
            if layer.relative_error > _ERROR_JUMP_FACTOR * max_error:
                return layer
            max_error = max(max_error, layer.relative_error)
    return None
