"""Keep the fp32 reference correct on older ONNX Runtimes, such as DirectML's 1.24."""

import onnx_ir as ir

from burnish.passes import decompositions, guard_conv_transposes, inference, inlining, traversal

from ..runtime import session_factory
from ..support.errors import ModelError

_LAYER_NORM_OPS = (("", "LayerNormalization"), ("com.microsoft", "SkipLayerNormalization"))
_AFFECTED_OPS = (*_LAYER_NORM_OPS, ("", "ConvTranspose"))


def create_reference_model(model: ir.Model) -> ir.Model:
    """Return `model`, or for an older runtime a copy with two-pass layer norms and validated ConvTranspose nodes."""
    nodes = (node for graph in traversal.get_root_graphs(model) for node in traversal.iter_nodes(graph))
    if not session_factory.has_legacy_kernels() or all((n.domain, n.op_type) not in _AFFECTED_OPS for n in nodes):
        return model
    model = inlining.create_inlined_copy(model)
    inference.annotate_model(model)
    if messages := guard_conv_transposes(model):
        raise ModelError(
            f"There is no fp32 baseline. {messages[0]}\nCorrect the node, or export the model again.", "no_baseline"
        )
    norms = [node for node in traversal.iter_nodes(model.graph) if (node.domain, node.op_type) in _LAYER_NORM_OPS]
    decompositions.decompose_nodes(model, norms, decompositions.normalization.decompose_two_pass_layer_norm)
    return model
