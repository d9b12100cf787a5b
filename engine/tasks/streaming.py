"""Run a recurrent model on a sequence of chunks, with its own state."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from burnish.passes import base, context, traversal

from ..metrics.functions import Array
from ..metrics.scoring import convert_to_array
from ..support.errors import RecipeError
from .base import Call, Outputs, TaskName, TaskRun

_STATE_PATTERN = re.compile(r"state|cache|hidden|mem|buffer|context|(^|[_.])[hc]\d*($|[_.])", re.IGNORECASE)
_INPUT_AFFIX_PATTERN = re.compile(r"^(in|input|prev|past|old|init|initial)[_.]|[_.](in|input|prev|old)(?=[_.\d]|$)")
_OUTPUT_AFFIX_PATTERN = re.compile(
    r"^(out|output|next|new|present|updated|final)[_.]|[_.](out|output|next|new|updated)(?=[_.\d]|$)|_?[nN]$"
)
_MIN_WAVEFORM_LENGTH = 32


@dataclass(frozen=True)
class StreamingTask:
    """Each entry of a batch's feed is a list of its chunks."""

    main_component: str
    state_pairs: Mapping[str, str]
    """The output that updates each state input."""
    state_shapes: Mapping[str, tuple[int | str | None, ...]]
    axis_positions: Mapping[str, tuple[str, int]]
    """For each named axis of the other inputs, an input and an index at which it occurs."""
    name: TaskName = "streaming"

    @property
    def input_component(self) -> str:
        return self.main_component

    def run_batch(self, feed: context.Tensors, reference: Outputs | None) -> TaskRun[Outputs]:
        step_count, state_outputs = len(next(iter(feed.values()))), frozenset(self.state_pairs.values())
        first_chunk = {name: np.asarray(chunks[0]) for name, chunks in feed.items()}
        state = {name: np.zeros(self._resolve_shape(name, first_chunk), np.float32) for name in self.state_pairs}
        steps = []
        for step in range(step_count):
            chunk = {name: chunks[step] for name, chunks in feed.items()}
            outputs = yield Call(
                self.main_component, chunk | state, is_timed=step == step_count // 2, state_outputs=state_outputs
            )
            state = {name: outputs[output] for name, output in self.state_pairs.items()}
            steps.append({name: convert_to_array(outputs[name]) for name in outputs if name not in state_outputs})
        chunk_shapes = {tensor.shape for tensor in first_chunk.values()}
        return {name: _join_steps([outputs[name] for outputs in steps], chunk_shapes) for name in steps[0]}

    def _resolve_shape(self, name: str, feed: context.Tensors) -> list[int]:
        def resolve_size(dim: int | str | None) -> int:
            if isinstance(dim, int):
                return dim
            if dim and dim in self.axis_positions:
                input_name, index = self.axis_positions[dim]
                return int(feed[input_name].shape[index])
            if dim and re.search("past|seq|len|time", dim, re.IGNORECASE):
                return 0
            return len(np.atleast_2d(max(feed.values(), key=np.size)))  # The batch size.

        return list(map(resolve_size, self.state_shapes[name]))


def _join_steps(arrays: list[Array], chunk_shapes: set[tuple[int, ...]]) -> Array:
    """Chunks of a waveform are concatenated, so that the metrics for audio apply. Other outputs are stacked."""
    first = arrays[0]
    if first.shape in chunk_shapes and first.ndim and first.size == first.shape[-1] >= _MIN_WAVEFORM_LENGTH:
        return np.concatenate(arrays, axis=-1)
    if first.ndim and len(first) == 1 and len({array.shape for array in arrays}) == 1:
        return np.concatenate(arrays)
    return convert_to_array(arrays)


def find_state_pairs(model: ir.Model) -> dict[str, str]:
    """Return the output that updates each state input, as names such as `h_in` and `h_out` show."""
    inputs = traversal.get_required_graph_inputs(model.graph)
    outputs = {_OUTPUT_AFFIX_PATTERN.sub("", value.name or "", count=1): value for value in model.graph.outputs}
    pairs = {}
    for value in inputs:
        key = _INPUT_AFFIX_PATTERN.sub("", value.name or "", count=1)
        output = outputs.get(key) or outputs.get(key.removesuffix("0").rstrip("_"))
        if output is not None and _STATE_PATTERN.search(key) and _can_feed_back(value, output):
            pairs[value.name or ""] = output.name or ""
    return pairs if len(pairs) < min(len(inputs), len(model.graph.outputs)) else {}


def create_streaming_task(component: str, model: ir.Model, state_pairs: Mapping[str, str]) -> StreamingTask:
    """Raise `RecipeError` unless `state_pairs` are recurrent pairs of `model`."""
    inputs = {value.name or "": value for value in traversal.get_required_graph_inputs(model.graph)}
    outputs = {value.name or "": value for value in model.graph.outputs}
    if not state_pairs:
        message = "`task: streaming`: no input and output are named as a state. Declare them: `state: {h_in: h_out}`."
        raise RecipeError(message, "no_state")
    for input_name, output_name in state_pairs.items():
        for kind, name, values in (("input", input_name, inputs), ("output", output_name, outputs)):
            if name not in values:
                suggestion = base.format_suggestion(name, values)
                raise RecipeError(f"state: the model has no {kind} {name!r}. {suggestion}", f"unknown_{kind}")
        if not _can_feed_back(inputs[input_name], outputs[output_name]):
            problem = f"{output_name!r} cannot be fed back to {input_name!r}: their types or declared shapes differ"
            raise RecipeError(f"state: {problem}. Pair each input with the output that updates it.", "invalid_state")
    if inputs.keys() <= state_pairs.keys() or outputs.keys() <= set(state_pairs.values()):
        raise RecipeError("state: one input and one output must remain for the data. Remove a pair.", "invalid_state")
    shapes = {
        name: tuple(dim if isinstance(dim, int) else dim.value for dim in value.shape or ())
        for name, value in inputs.items()
    }
    axis_positions = {
        dim: (name, index)
        for name in inputs.keys() - state_pairs.keys()
        for index, dim in enumerate(shapes[name])
        if isinstance(dim, str)
    }
    return StreamingTask(component, state_pairs, {name: shapes[name] for name in state_pairs}, axis_positions)


def _can_feed_back(state: ir.Value, output: ir.Value) -> bool:
    sizes, output_sizes = traversal.get_static_sizes(state), traversal.get_static_sizes(output)
    if sizes is None or not isinstance(state.type, ir.TensorType) or output.dtype not in (None, state.dtype):
        return False
    return output_sizes is None or (
        len(sizes) == len(output_sizes)
        and all(None in pair or pair[0] == pair[1] for pair in zip(sizes, output_sizes, strict=True))
    )
