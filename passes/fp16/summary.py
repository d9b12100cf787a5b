"""Statistics and findings of a conversion, for the report."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from ..base import Finding
from ..graph import traversal
from ..precision.operators import COMPUTE_BOUND_OPS, get_known_op_type, get_node_name
from ..precision.reasons import Fp32Reason
from ..simulation.float_format import FloatFormat


def compute_converted_fractions(
    model: ir.Model, mac_counts: Mapping[str, int], dtype: ir.DataType
) -> tuple[float, float]:
    """Return the fractions of the weight elements and of the MACs of `model` that are in `dtype`."""
    nodes, float_dtypes = list(traversal.iter_nodes(model.graph)), (dtype, ir.DataType.FLOAT)
    values = (node.outputs[0] for node in nodes if traversal.is_op(node, "Constant"))
    constants = (traversal.get_constant(value) for value in values if value.dtype in float_dtypes)
    sizes: Counter[ir.DataType] = Counter()
    for tensor in (*constants, *(tensor for _, tensor in traversal.iter_initializers(model))):
        if tensor is not None and tensor.dtype in float_dtypes:
            sizes[tensor.dtype] += tensor.size
    converted = (node for node in nodes if any(value.dtype == dtype for value in node.outputs))
    mac_count = sum(mac_counts.get(get_node_name(node), 0) for node in converted)
    return sizes[dtype] / max(sizes.total(), 1), mac_count / max(sum(mac_counts.values()), 1)


def create_findings(reasons: Mapping[ir.Node, Fp32Reason], heading: str, float_format: FloatFormat) -> list[Finding]:
    """Return one finding for each reason, those with the most compute-bound nodes first."""
    groups = defaultdict(list)
    for node, reason in reasons.items():
        groups[reason].append(node)
    compute_bound = Counter(reason for node, reason in reasons.items() if get_known_op_type(node) in COMPUTE_BOUND_OPS)
    ranked = sorted(groups.items(), key=lambda group: (-compute_bound[group[0]], -len(group[1])))
    return [
        Finding(f"{heading} {reason.format_text(float_format)}", tuple(map(get_node_name, nodes)), reason.name.lower())
        for reason, nodes in ranked
    ]
