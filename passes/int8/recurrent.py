"""Replace LSTM nodes by ONNX Runtime's DynamicQuantizeLSTM, which quantizes its input and each state at run time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..precision.operators import get_node_name
from .rewriter import Int8Rewriter
from .schemes import QuantizationScheme
from .weight_quantization import quantize_rows

_DOMAIN = "com.microsoft"
_LSTM_INPUT_COUNT = 8


@dataclass(frozen=True, eq=False)
class QuantizedLstm:
    node: ir.Node
    weights: tuple[ir.TensorProtocol, ...]
    """W and R, each with the shape (directions, inputs, 4 * hidden size)."""
    parameters: tuple[ir.TensorProtocol, ...]
    """The scales and the zero points of W, and then of R."""

    @property
    def name(self) -> str:
        return get_node_name(self.node)


def quantize_lstm_nodes(
    model: ir.Model, excluded: Collection[ir.Node], scheme: QuantizationScheme
) -> list[QuantizedLstm]:
    """Quantize the weights of each LSTM that is their only consumer, and has a form that the kernel supports."""
    nodes = (node for node in traversal.iter_nodes(model.graph) if traversal.is_op(node, "LSTM"))
    matches = (_quantize_lstm(node, scheme) for node in nodes if node not in excluded)
    return [lstm for lstm in matches if lstm is not None]


def _quantize_lstm(node: ir.Node, scheme: QuantizationScheme) -> QuantizedLstm | None:
    if node.attributes.get_int("layout", 0):
        return None
    weights, parameters = [], []
    for value in (traversal.get_required_input(node, index) for index in (1, 2)):
        tensor = traversal.get_constant(value)
        if tensor is None or tensor.dtype != ir.DataType.FLOAT or len(value.uses()) > 1:
            return None
        if not np.isfinite(array := tensor.numpy()).all():
            return None
        levels, scales = quantize_rows(array.reshape(-1, array.shape[2]), scheme)
        scales = scales.reshape(array.shape[:2])
        weights.append(ir.Tensor(np.ascontiguousarray(levels.reshape(array.shape).transpose(0, 2, 1))))
        parameters += [ir.Tensor(scales), ir.Tensor(np.full(scales.shape, scheme.weight_zero_point, levels.dtype))]
    return QuantizedLstm(node, tuple(weights), tuple(parameters))


def write_lstm_nodes(rewriter: Int8Rewriter, layers: Iterable[QuantizedLstm]) -> None:
    for layer in layers:
        node = rewriter.nodes[layer.name]
        weights = [rewriter.add_constant(f"{layer.name}/weight_int8", tensor) for tensor in layer.weights]
        parameters = [rewriter.add_constant(f"{layer.name}/weight_parameter", tensor) for tensor in layer.parameters]
        others = [traversal.get_optional_input(node, index) for index in range(3, _LSTM_INPUT_COUNT)]
        rewriter.set_inputs(node, [node.inputs[0], *weights, *others, *parameters])
        node.domain, node.op_type = _DOMAIN, "DynamicQuantizeLSTM"
        node.attributes.pop("layout", None)
        rewriter.model.opset_imports.setdefault(_DOMAIN, 1)
