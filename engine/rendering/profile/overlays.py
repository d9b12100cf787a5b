"""Color a model's nodes in Model Explorer by latency, provider, precision and error."""

import math
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import onnx_ir as ir

from burnish.passes import inference, traversal

from ...results.placement import Placement
from ...results.profile import Profile
from ...targets.registry import CPU
from .explorer_ids import compute_explorer_ids
from .node_data import ERROR_STYLE, LATENCY_STYLE, RED, ExplorerId, NodeDataResult, write_categories, write_node_data


def write_overlays(
    model: ir.Model,
    directory: Path,
    *,
    profile: Profile | None = None,
    errors: Mapping[str, float] | None = None,
    placement: Placement | None = None,
    raw_model: ir.Model | None = None,
) -> list[Path]:
    """Write the precision overlay, and one for each of `profile`, `errors` and `placement` that is given.

    These use the node names of the normalized `model`. `raw_model` is the file that the user will open, if it differs.
    """
    ids = compute_explorer_ids(model, raw_model or model)

    def key_by_id[Value](values: Mapping[str, Value]) -> dict[ExplorerId, Value]:
        return {ids[name]: value for name, value in values.items() if name in ids}

    latencies = {row.name: {"value": row.mean_ms} for row in profile.nodes} if profile else {}
    providers = _get_assigned_providers(model, placement) if placement and not profile else {}
    error_results = {name: _create_error_result(error) for name, error in (errors or {}).items()}
    return [
        *write_node_data(directory, "latency", key_by_id(latencies), LATENCY_STYLE),
        *write_categories(directory, "provider", key_by_id(_get_profiled_providers(profile) if profile else providers)),
        *write_categories(directory, "precision", key_by_id(_infer_precisions(model))),
        *write_node_data(directory, "error", key_by_id(error_results), ERROR_STYLE),
    ]


def _get_profiled_providers(profile: Profile) -> dict[str, str]:
    fused = {name: row.provider for row in (*profile.nodes, *profile.partitions) for name in row.fused}
    return fused | {row.name: row.provider for row in profile.nodes}


def _get_assigned_providers(model: ir.Model, placement: Placement) -> dict[str, str]:
    names = [node.name or "" for node in traversal.iter_nodes(model.graph) if not traversal.is_op(node, "Constant")]
    return dict.fromkeys(names, placement.provider) | dict.fromkeys(placement.cpu_nodes, CPU.provider)


def _create_error_result(error: float) -> NodeDataResult:
    """JSON has no number for an infinity or a NaN."""
    return {"value": float(error)} if math.isfinite(error) else {"value": str(error), "bgColor": RED}


def _infer_precisions(model: ir.Model) -> dict[str, str]:
    annotated = model.clone()
    inference.annotate_model(annotated)
    return {
        node.name or "": label for node in traversal.iter_nodes(annotated.graph) if (label := _get_node_precision(node))
    }


def _get_node_precision(node: ir.Node) -> str | None:
    """Return the dtype of the node's first float output, or else of its first input."""
    inputs = [value for value in node.inputs if value is not None]
    producers = [value.producer() for value in inputs[:2]]
    if producers and all(traversal.is_op(producer, "DequantizeLinear") for producer in producers):
        quantized = producers[-1].inputs[0] if producers[-1] else None
        if quantized and quantized.dtype:
            return f"{_get_type_name(quantized.dtype)} (dequantized)"
    output_types = [value.dtype for value in node.outputs if value.dtype]
    input_types = [value.dtype for value in inputs if value.dtype]
    types = [dtype for dtype in output_types if dtype.is_floating_point()] or input_types or output_types
    return _get_type_name(types[0]) if types else None


@cache
def _get_type_name(dtype: ir.DataType) -> str:
    return "string" if dtype == ir.DataType.STRING else dtype.numpy().name
