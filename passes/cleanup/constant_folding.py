"""Evaluate the nodes that do not depend on the graph inputs."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ..context import Context, InferenceError
from ..graph import kernels, lazy_tensors, operators, traversal
from ..graph.dimensions import require_static
from ..graph.failure import MatchFailure
from ..graph.rewriter import Rewriter
from ..graph.value_analysis import EXACT_TYPES, MAX_EVALUATED_BYTES
from .duplicates import is_pure_node
from .rule import define_rule

_MAX_MATERIALIZED_BYTES = 128 << 20
"""Limits both the source tensors of one derived weight and the total of the retained ONNX Runtime results."""
_MAX_DERIVATIONS = 8
"""How many deferred steps may lie between a weight and the file. Every read repeats them all."""
_MAX_NODE_DEGREE = 16
"""The most consumers of a weight, and inputs of each, that are inspected to see whether folding frees it."""
_DERIVATION_COUNT_KEY = "burnish.derivations"


def derive_tensor(
    function: Callable[..., lazy_tensors.Array],
    sources: Sequence[ir.TensorProtocol],
    dtype: ir.DataType,
    shape: Sequence[int],
) -> ir.TensorProtocol:
    """Return `function` of the arrays of `sources`: eagerly if the result is small, otherwise as a lazy tensor."""

    def compute() -> lazy_tensors.Array:
        with np.errstate(all="ignore"):
            return function(*(source.numpy() for source in sources))

    if sum(source.nbytes for source in sources) > _MAX_MATERIALIZED_BYTES:
        raise MatchFailure(t"the source tensors exceed {_MAX_MATERIALIZED_BYTES} bytes")
    if math.prod(shape) * dtype.itemsize <= MAX_EVALUATED_BYTES:
        return ir.Tensor(np.array(compute(), order="C"), dtype)  # A view would keep its whole source in memory.
    return _record_derivation(sources, lazy_tensors.create_lazy_tensor(compute, dtype, shape))


def scale_tensor(tensor: ir.TensorProtocol, scale: float) -> ir.TensorProtocol:
    """Return `tensor` times `scale`: eagerly if it is small, otherwise as a streamed tensor."""
    if tensor.nbytes <= MAX_EVALUATED_BYTES:
        return derive_tensor(lambda array: array * scale, [tensor], tensor.dtype, tensor.shape.numpy())
    multiply = np.errstate(all="ignore")(lambda block: block * scale)
    return _record_derivation([tensor], lazy_tensors.map_elements(tensor, multiply, tensor.dtype))


def _record_derivation(sources: Sequence[ir.TensorProtocol], tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    tensor.meta[_DERIVATION_COUNT_KEY] = 1 + sum(source.meta.get(_DERIVATION_COUNT_KEY, 0) for source in sources)
    if tensor.meta[_DERIVATION_COUNT_KEY] > _MAX_DERIVATIONS:
        raise MatchFailure(t"the weight would be derived in more than {_MAX_DERIVATIONS} deferred steps")
    return tensor


@define_rule("constant_nodes", "Constant")
def fold_constant_node(rewriter: Rewriter, node: ir.Node) -> bool:
    (output,) = node.outputs
    return not output.is_graph_output() and rewriter.fold_node(node, [rewriter.analysis.get_tensor(output)])


@define_rule("fold_constants", *kernels.SUPPORTED_OPS - {"Identity"})
def fold_constants(rewriter: Rewriter, node: ir.Node) -> bool:
    analysis, output = rewriter.analysis, node.outputs[0]
    if not _has_only_constant_inputs(rewriter, node):
        return False
    if analysis.get_info(output).elements is not None:
        return rewriter.fold_node(node, [ir.Tensor(analysis.get_array(output), analysis.get_dtype(output))])
    exceeds_budget = analysis.get_info(output).get_byte_count() > _compute_byte_budget(rewriter, node)
    if exceeds_budget or kernels.is_weight_decoding(analysis, node):
        return False
    sources = [analysis.get_tensor(value) for value in kernels.get_data_inputs(node)]
    dtype, shape = analysis.get_dtype(output), require_static(analysis.get_shape(output))
    if dtype.bitwidth < 8:
        return False
    if node.op_type == "Cast" and sources[0].dtype == ir.DataType.DOUBLE and dtype == ir.DataType.FLOAT:
        return rewriter.fold_node(node, [_record_derivation(sources, lazy_tensors.cast_tensor(sources[0], dtype))])
    if node.op_type in operators.RESHAPE_OPS and sources[0].nbytes > MAX_EVALUATED_BYTES:
        streamed = lazy_tensors.StreamedTensor(lambda: lazy_tensors.iter_blocks(sources[0]), dtype, shape)
        return streamed.size == sources[0].size and rewriter.fold_node(node, [_record_derivation(sources, streamed)])
    if not kernels.accepts_any_data(analysis, node):
        return False
    return rewriter.fold_node(node, [derive_tensor(kernels.create_kernel(analysis, node), sources, dtype, shape)])


def _has_only_constant_inputs(rewriter: Rewriter, node: ir.Node) -> bool:
    return all(value is None or rewriter.analysis.get_info(value).tensor is not None for value in node.inputs)


def _compute_byte_budget(rewriter: Rewriter, node: ir.Node) -> float:
    """Return the size limit for the outputs of `node`: its fraction of the weight bytes that folding frees."""

    def frees_inputs(consumer: ir.Node) -> bool:
        is_small = len(consumer.inputs) <= _MAX_NODE_DEGREE
        return consumer is node or (is_small and _has_only_constant_inputs(rewriter, consumer))

    freed_bytes = 0.0
    for value in filter(None, node.inputs):
        tensor = rewriter.analysis.get_info(value).tensor
        if tensor is None or tensor.dtype == ir.DataType.STRING or value.is_graph_output():
            continue
        consumer_count = rewriter.use_counts[value]
        if consumer_count == 1 or (consumer_count <= _MAX_NODE_DEGREE and all(map(frees_inputs, value.consumers()))):
            freed_bytes += tensor.nbytes / consumer_count
    return max(freed_bytes, MAX_EVALUATED_BYTES)


def _get_constant_inputs(rewriter: Rewriter, node: ir.Node) -> dict[ir.Value, ir.TensorProtocol]:
    tensors = {value: rewriter.analysis.get_info(value).tensor for value in filter(None, node.inputs)}
    return {value: tensor for value, tensor in tensors.items() if tensor is not None}


def can_evaluate(rewriter: Rewriter, node: ir.Node, pending_outputs: set[ir.Value]) -> bool:
    """Whether ONNX Runtime computes `node` safely and portably from constants and `pending_outputs`."""
    analysis, inputs = rewriter.analysis, list(filter(None, node.inputs))
    computed = (value for value in inputs if analysis.get_info(value).tensor is None)
    if not inputs or not pending_outputs.issuperset(computed) or not is_pure_node(node, analysis.opset):
        return False
    if any(analysis.get_info(value).dtype not in EXACT_TYPES for value in inputs):
        return False
    try:
        if kernels.is_weight_decoding(analysis, node):
            return False
        if node.op_type == "Cast" and analysis.get_dtype(node.outputs[0]).is_integer():
            return False  # Left to the NumPy kernel, which checks for out-of-range values.
        # An integer division by zero would end the process.
        if node.op_type in ("Div", "Mod") and analysis.get_dtype(inputs[1]).is_integer():
            return bool((analysis.get_array(inputs[1]) > 0).all())
    except MatchFailure:
        return False
    return sum(tensor.nbytes for tensor in _get_constant_inputs(rewriter, node).values()) <= _MAX_MATERIALIZED_BYTES


def evaluate_nodes(
    rewriter: Rewriter, context: Context, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value]
) -> dict[ir.Value, lazy_tensors.Array]:
    """Return the `outputs` of `nodes`, which read only constants and each other. Raises `InferenceError`."""
    copies: dict[ir.Value, ir.Value] = {}
    graph = ir.Graph([], [], nodes=[], opset_imports={"": rewriter.analysis.opset}, name="constants")
    for node in nodes:
        for value, tensor in _get_constant_inputs(rewriter, node).items():
            if value not in copies:
                copies[value] = traversal.add_initializer(graph, f"v{len(copies)}", tensor)
        for value in node.outputs:
            copies[value] = ir.Value(name=value.name and f"v{len(copies)}")
        inputs = [value and copies[value] for value in node.inputs]
        graph.append(ir.Node("", node.op_type, inputs, node.attributes, outputs=[copies[v] for v in node.outputs]))
    graph.outputs.extend(copies[value] for value in outputs)
    results = context.compute(ir.Model(graph, ir_version=rewriter.model.ir_version), {})
    return {value: results[copies[value].name or ""] for value in outputs}


class RuntimeConstantFolder:
    """Folds the operators that have no NumPy kernel, many in one run of ONNX Runtime."""

    def __init__(self, rewriter: Rewriter, context: Context) -> None:
        self._rewriter, self._context = rewriter, context
        self._attempted_nodes: set[ir.Node] = set()
        self._remaining_bytes = _MAX_MATERIALIZED_BYTES
        self.consumers: set[ir.Node] = set()
        """The consumers of the constants that the last `fold_nodes` created."""

    def fold_nodes(self) -> int:
        """Fold the nodes whose inputs are constant, and return their count."""
        folded_count = 0
        self.consumers.clear()
        for graph in list(traversal.iter_graphs(self._rewriter.model.graph)):
            batch: list[ir.Node] = []
            pending_outputs: set[ir.Value] = set()
            batch_bytes = 0
            for node in list(graph):
                if not self._is_foldable(node, pending_outputs):
                    continue
                input_bytes = sum(tensor.nbytes for tensor in _get_constant_inputs(self._rewriter, node).values())
                if batch_bytes + input_bytes > _MAX_MATERIALIZED_BYTES:
                    folded_count += self._fold_batch(batch)
                    batch, batch_bytes = [], 0
                batch.append(node)
                pending_outputs.update(node.outputs)
                batch_bytes += input_bytes
            folded_count += self._fold_batch(batch)
        return folded_count

    def _is_foldable(self, node: ir.Node, pending_outputs: set[ir.Value]) -> bool:
        if node in self._attempted_nodes or not can_evaluate(self._rewriter, node, pending_outputs):
            return False
        return all(map(partial(self._can_store, node), node.outputs))

    def _can_store(self, node: ir.Node, value: ir.Value) -> bool:
        info = self._rewriter.analysis.get_info(value)
        if not self._rewriter.is_live(value):
            return True
        if info.dtype not in EXACT_TYPES:
            return False
        try:
            budget = min(_compute_byte_budget(self._rewriter, node), max(self._remaining_bytes, MAX_EVALUATED_BYTES))
            return info.get_byte_count() <= budget
        except MatchFailure:
            return True

    def _fold_batch(self, nodes: list[ir.Node]) -> int:
        """Fold `nodes` in one session. On an `InferenceError`, bisect to isolate the failing node."""
        ready: list[ir.Node] = []
        available: set[ir.Value] = set()
        for node in filter(self._rewriter.contains_node, nodes):
            if available.issuperset(set(filter(None, node.inputs)) - _get_constant_inputs(self._rewriter, node).keys()):
                ready.append(node)
                available.update(node.outputs)
        outputs = [value for node in ready for value in node.outputs if self._rewriter.is_live(value)]
        if not outputs:
            return 0
        try:
            arrays = evaluate_nodes(self._rewriter, self._context, ready, outputs)
        except InferenceError:
            if len(ready) > 1:
                return self._fold_batch(ready[: len(ready) // 2]) + self._fold_batch(ready[len(ready) // 2 :])
            self._attempted_nodes.update(ready)
            return 0
        return sum(self._store_results(node, list(map(arrays.get, node.outputs))) for node in ready)

    def _store_results(self, node: ir.Node, arrays: list[lazy_tensors.Array | None]) -> bool:
        self._attempted_nodes.add(node)
        size = sum(array.nbytes for array in arrays if array is not None)
        if not _has_only_constant_inputs(self._rewriter, node) or size > _compute_byte_budget(self._rewriter, node):
            return False
        if size > MAX_EVALUATED_BYTES:
            if size > self._remaining_bytes:
                return False
            self._remaining_bytes -= size
        self.consumers.update(consumer for value in node.outputs for consumer in value.consumers())
        return self._rewriter.fold_node(node, [None if array is None else ir.Tensor(array) for array in arrays])
