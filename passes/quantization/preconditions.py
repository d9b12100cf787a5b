"""The nodes that no quantizing pass may change, and the opset that its operators need."""

import onnx_ir as ir

from ..context import Context, PassEvaluator
from ..graph import inference, traversal
from ..graph.opset_conversion import convert_model
from ..precision.coverage import CoverageGaps, find_coverage_gaps
from ..precision.exactness import find_precision_sensitive_nodes
from ..precision.reasons import Fp32Reason
from ..precision.value_provenance import compute_provenances


def find_quantization_gaps(model: ir.Model, evaluator: PassEvaluator | None) -> CoverageGaps:
    """Return the nodes whose quantization error one forward pass on the data does not show."""
    gaps = find_coverage_gaps(model, evaluator)
    text = "These nodes reach the outputs only through fed-back state, so one step shows a fraction of their error."
    nodes = filter(gaps.integrator_input_nodes.__contains__, traversal.iter_nodes(model.graph))
    gaps.add_record("state", Fp32Reason.RECURRENT_STATE, text, nodes)
    return gaps


def find_precision_critical_nodes(model: ir.Model) -> dict[ir.Node, Fp32Reason]:
    """Return the nodes that compute shapes or positions. Their errors are discrete, so a sample can miss them."""
    reasons = find_precision_sensitive_nodes(model.graph, compute_provenances(model.graph), integer_derived=())
    return {
        node: reason
        for node, reason in reasons.items()
        if reason in (Fp32Reason.SHAPE_COMPUTATION, Fp32Reason.POSITION)
    }


def raise_opset(model: ir.Model, version: int, context: Context) -> tuple[ir.Model, tuple[str, ...]]:
    """Return the annotated `model` at opset `version` or later, and a note if it was converted."""
    source_version = model.opset_imports.get("", version)
    if source_version >= version:
        return model, ()
    converted = convert_model(model, version, context)
    inference.annotate_model(converted)
    return converted, (f"The opset was raised from {source_version} to {version} for the quantized operators.",)
