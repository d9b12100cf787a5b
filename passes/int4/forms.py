"""Replace the consumers of a weight by MatMulNBits and GatherBlockQuantized, or by the QDQ form."""

import numpy as np
import onnx_ir as ir

from ..graph import traversal
from ..graph.builder import NodeBuilder
from ..graph.rewriter import Rewriter
from .rounding import QuantizedWeight
from .scheme import WeightOnlyScheme
from .weights import get_activation, is_lookup

_DOMAIN = "com.microsoft"
_INT8_ACCURACY_LEVEL = 4


class NodeWriter:
    """Stores each tensor once in the main graph, for all its consumers in any subgraph."""

    def __init__(self, rewriter: Rewriter, scheme: WeightOnlyScheme) -> None:
        self._rewriter, self._scheme = rewriter, scheme
        self._values: dict[int, ir.Value] = {}

    def replace_consumer(self, node: ir.Node, quantized: QuantizedWeight) -> None:
        """The node that reads the weight inherits the name of `node`, so that later passes can match it."""
        builder = self._rewriter.create_builder(node)
        if is_lookup(node):
            result = self._add_lookup(builder, node, quantized)
        else:
            result = _add_gemm_terms(builder, node, self._add_product(builder, node, quantized), quantized)
        self._rewriter.replace_subgraph(builder, {node.outputs[0]: result})

    def _add_product(self, builder: NodeBuilder, node: ir.Node, quantized: QuantizedWeight) -> ir.Value:
        weight, block_format = quantized.weight, quantized.format
        if self._scheme.is_qdq:
            matrix = self._add_dequantization(builder, quantized)
            matrix = builder.add_op("Transpose", matrix, perm=[1, 0]) if weight.is_table else matrix
            return builder.add_op("MatMul", get_activation(node), matrix, name=node.name)
        levels, scales, zero_points = self._get_operands(quantized)
        if self._scheme.accuracy_level == _INT8_ACCURACY_LEVEL and not scales.is_initializer():
            # The CPU's int8 kernel prepacks constant levels with their scales, and returns garbage if only the levels
            # are constant. Graph optimization removes this node and the Cast together; without it, neither is constant.
            levels = builder.add_op("Identity", levels)
        return builder.add_op(
            "MatMulNBits",
            *(get_activation(node), levels, scales, zero_points),
            domain=_DOMAIN,
            name=node.name,
            K=weight.channel_count,
            N=weight.output_count,
            bits=block_format.bits,
            block_size=block_format.block_size,
            accuracy_level=self._scheme.accuracy_level or None,
        )

    def _add_lookup(self, builder: NodeBuilder, node: ir.Node, quantized: QuantizedWeight) -> ir.Value:
        weight, block_format, indices = quantized.weight, quantized.format, get_activation(node)
        if self._scheme.is_qdq:
            return builder.add_op("Gather", self._add_dequantization(builder, quantized), indices, name=node.name)
        levels, scales, zero_points = self._get_operands(quantized)
        levels = builder.add_op("Reshape", levels, [weight.output_count, -1])
        if self._scheme.has_block_gather:
            attributes = {"bits": block_format.bits, "block_size": block_format.block_size, "quantize_axis": 1}
            operands = levels, indices, scales, zero_points
            rows = builder.add_op("GatherBlockQuantized", *operands, domain=_DOMAIN, name=node.name, **attributes)
        else:
            dtype = weight.tensor.dtype
            steps = builder.add_op("Cast", builder.add_op("Gather", levels, indices, name=node.name), to=int(dtype))
            steps = builder.add_op("Sub", steps, np.array(block_format.default_zero_point, dtype.numpy()))
            block_indices = np.arange(quantized.levels.size // weight.output_count) // block_format.block_size
            row_scales = builder.add_op("Gather", builder.add_op("Gather", scales, indices), block_indices, axis=-1)
            rows = builder.add_op("Mul", steps, row_scales)
        if weight.channel_count % block_format.block_size:
            return builder.add_list_op("Slice", rows, starts=[0], ends=[weight.channel_count], axes=[-1])
        return rows

    def _add_dequantization(self, builder: NodeBuilder, quantized: QuantizedWeight) -> ir.Value:
        weight, is_blocked = quantized.weight, quantized.format.bits == 4
        return builder.add_op(
            "DequantizeLinear",
            self._get_constant(quantized.signed_levels, f"{weight.name}/int{quantized.format.bits}"),
            self._get_constant(quantized.qdq_scales, f"{weight.name}/scales"),
            axis=0 if is_blocked or weight.is_table else 1,
            block_size=quantized.format.block_size if is_blocked else None,
        )

    def _get_operands(self, quantized: QuantizedWeight) -> tuple[ir.Value, ir.Value, ir.Value | None]:
        name, zero_points = quantized.weight.name, quantized.zero_points
        return (
            self._get_constant(quantized.levels, f"{name}/int{quantized.format.bits}"),
            self._get_constant(quantized.scales, f"{name}/scales", quantized.weight.tensor.dtype),
            None if zero_points is None else self._get_constant(zero_points, f"{name}/zero_points"),
        )

    def _get_constant(self, tensor: ir.TensorProtocol, name: str, dtype: ir.DataType | None = None) -> ir.Value:
        """Return `tensor` as `dtype`. ONNX Runtime folds the Cast when it loads the model."""
        if id(tensor) not in self._values:
            rewriter, graph = self._rewriter, self._rewriter.model.graph
            value = traversal.add_initializer(graph, rewriter.names.create_unique_name(name), tensor)
            if dtype is not None and dtype != tensor.dtype:
                builder = NodeBuilder(rewriter.names, rewriter.analysis.opset, name)
                value = builder.add_op("Cast", value, to=int(dtype))
                rewriter.insert_nodes(builder, graph[0], before=True)
            self._values[id(tensor)] = value
        return self._values[id(tensor)]


def _add_gemm_terms(builder: NodeBuilder, node: ir.Node, product: ir.Value, quantized: QuantizedWeight) -> ir.Value:
    """Apply `alpha`, `beta` and the bias of a Gemm. ONNX Runtime fuses the Add into MatMulNBits where it can."""

    def multiply(value: ir.Value, attribute_name: str) -> ir.Value:
        factor = np.array(node.attributes.get_float(attribute_name, 1.0), quantized.weight.tensor.dtype.numpy())
        return value if factor == 1 else builder.add_op("Mul", value, factor)

    product, bias = multiply(product, "alpha"), traversal.get_optional_input(node, 2)
    return product if bias is None else builder.add_op("Add", product, multiply(bias, "beta"))
