"""The stages of the int8 pass: select the mode, calibrate, quantize the weights, and search within the limits."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import onnx_ir as ir

from ..base import Coverage, Outcome, PassError
from ..context import Context, PassEvaluator
from ..graph import traversal
from ..graph.decompositions import extract_projections
from ..graph.operators import CONVOLUTION_OPS, MATMUL_OPS
from ..precision.mac_count import count_macs_by_node
from ..precision.node_overrides import resolve_node_overrides
from ..precision.preparation import inline_local_functions, prepare_model
from ..precision.reasons import Fp32Reason
from ..precision.search import BatchSplit, GroupSelection, search_excluded_groups, split_batches
from ..precision.trials import ExcludedGroups
from ..quantization.preconditions import find_precision_critical_nodes, find_quantization_gaps, raise_opset
from .candidates import Int8CandidateBuilder, WholeGraphCandidateBuilder
from .gates import convert_spatial_means
from .layers import QuantizableLayer, find_quantizable_layers
from .parameter_estimation import Int8ParameterEstimator
from .profitability import LayerProfile, measure_layer_profile
from .reasons import AnySkipReason, Int8SkipReason
from .schemes import QuantizationScheme, select_scheme
from .summary import Int8Summary, is_quantized
from .weight_only import WeightOnlyTensor, find_embedding_tables, find_weight_only_tensors

if TYPE_CHECKING:
    from . import Int8

_DYNAMIC_OPSET, _PER_CHANNEL_OPSET, _16_BIT_OPSET = 11, 13, 21
_MIN_HOLDOUT_SAMPLES = 8
"""Static ranges clip what calibration did not see, and a smaller holdout too often contains no such sample."""
_MINOR_MAC_FRACTION = 0.1
"""A layer type with at most this fraction of the MACs does not affect the choice of mode."""
_PROFILE_CALIBRATION_BATCHES = 2
_NOT_FASTER_SUMMARY = "no layer is faster in int8 on this CPU"
_SIZE_ADVICE = "To quantize it anyway, for its size or for another CPU, set `keep_if: always` on the int8 pass."


def quantize_model(source: ir.Model, context: Context, options: Int8) -> Outcome:
    if is_quantized(source):
        return Outcome(source, changed=False, summary="already in int8")
    scheme, evaluator = select_scheme(context.target, options), context.bench
    inlined_model = inline_local_functions(source)
    excluded_names = {node.name for node in resolve_node_overrides(options, source, inlined_model).excluded_nodes}
    prepare_model(inlined_model)
    extract_projections(inlined_model, lambda node: node.name not in excluded_names)
    static_types = _select_static_op_types(inlined_model, context, options, scheme)
    min_opset = _PER_CHANNEL_OPSET if static_types and scheme.per_channel else _DYNAMIC_OPSET
    model, notes = _ensure_min_opset(inlined_model, _16_BIT_OPSET if scheme.wide_dtype else min_opset, context)
    if static_types:
        convert_spatial_means(model)
    excluded_nodes, coverage = _find_unverifiable_nodes(model, evaluator, static_types)
    excluded_nodes |= dict.fromkeys(find_precision_critical_nodes(model), Int8SkipReason.PRECISION_CRITICAL)
    excluded_nodes |= {
        node: Int8SkipReason.USER_EXCLUDED for node in traversal.iter_nodes(model.graph) if node.name in excluded_names
    }
    layers, reasons = find_quantizable_layers(model, static_types, excluded_nodes, scheme)
    split = split_batches(evaluator.batch_count if evaluator else 0)
    profile = None
    if _should_profile(layers, context, options):
        profile = _profile_candidate(model, static_types, excluded_nodes, scheme, options, context, split.tuning)
    if profile is not None:
        slower_names = profile.gains.keys() - profile.select_faster_layers(profile.gains)
        if len(slower_names) == len(layers):
            return Outcome(source, changed=False, summary=_NOT_FASTER_SUMMARY, notes=(_SIZE_ADVICE,))
        excluded_nodes |= {layer.node: Int8SkipReason.SLOWER for layer in layers if layer.name in slower_names}
        layers, reasons = find_quantizable_layers(model, static_types, excluded_nodes, scheme)

    estimator = Int8ParameterEstimator(model, layers, excluded_nodes, scheme, options, context.target)
    calibrated, holdout_error = False, None
    if estimator.layers and evaluator is not None and not evaluator.has_generated_inputs:
        # Dynamic int8 needs no calibration, so data that is too small to split is used only to verify it.
        holdout_error = _check_holdout_size(evaluator, split.holdout)
        calibrated = holdout_error is None or any(layer.is_static for layer in estimator.layers)
        if calibrated:
            estimator.calibrate_activations(context, split.tuning)
        else:
            notes += (f"GPTQ and SmoothQuant were skipped, because {holdout_error}.",)
    context.set_status("int8: quantizing weights")
    estimator.quantize_weights()
    weight_only_tensors = _select_weight_only_tensors(model, estimator, excluded_nodes, context, options, scheme)
    builder_class = WholeGraphCandidateBuilder if scheme.wide_dtype and estimator.layers else Int8CandidateBuilder
    candidates = builder_class(model, estimator, weight_only_tensors, scheme)
    candidates.profile = profile
    mac_counts = count_macs_by_node(model, estimator.shapes)

    excluded_groups: ExcludedGroups = frozenset()
    search_result = None
    if options.search and evaluator is not None and (estimator.layers or estimator.lstm_layers or weight_only_tensors):
        if isinstance(candidates, WholeGraphCandidateBuilder) and len(scheme.activation_dtypes) > 1:
            search_result = _search_widths(candidates, mac_counts, evaluator, split)
        if search_result is None or not search_result.trial_result.passed:
            node_groups = candidates.create_node_groups(mac_counts, by_size=options.aim == "size")
            optional_groups = {tensor.name for tensor in weight_only_tensors if options.aim == "speed"}
            search_result = search_excluded_groups(
                node_groups,
                candidates.build_model,
                evaluator,
                search_result.split if search_result else split,
                is_empty=lambda names: len(names | optional_groups) == len(node_groups),
                calibrated=calibrated,
            )
        excluded_groups = search_result.excluded if search_result.trial_result.passed else excluded_groups
    summary = Int8Summary(model, estimator, candidates, excluded_groups, reasons | estimator.skip_reasons, mac_counts)
    outcome = replace(summary.create_outcome(source, context, search_result, split, notes), coverage=coverage)
    if outcome.failure and excluded_groups and evaluator is not None:
        violations = evaluator.evaluate_candidate(candidates.build_model(frozenset())).violations
        cause = f" With every layer in int8: {violations[0].rstrip('.')}." if violations else ""
        advice = "Raise the limit under `accuracy` (`--set accuracy.METRIC=VALUE`), or remove the int8 pass."
        return replace(outcome, failure=f"No layer could be quantized to int8 within the limits.{cause} {advice}")
    return replace(outcome, unchecked=(holdout_error,)) if calibrated and outcome.changed and holdout_error else outcome


def _should_profile(layers: Sequence[QuantizableLayer], context: Context, options: Int8) -> bool:
    """Only networks with depthwise layers are profiled, so that the others do not depend on a timing."""
    is_timed = context.target.is_cpu and context.bench is not None and context.bench.is_on_target
    requires_speed = "speed" in options.get_objectives() and options.keep_if != "always"
    is_whole_model = not any(context.other_component_bytes)  # A benchmark includes the other components.
    has_depthwise = any(layer.is_static and layer.is_depthwise for layer in layers)
    return is_timed and requires_speed and is_whole_model and has_depthwise


def _profile_candidate(
    model: ir.Model,
    static_types: Sequence[str],
    excluded_nodes: Mapping[ir.Node, AnySkipReason],
    scheme: QuantizationScheme,
    options: Int8,
    context: Context,
    batches: Sequence[int],
) -> LayerProfile | None:
    """Quantize a clone of `model` with the least calibration, and profile it, unless no layer remains.

    This precedes the equalization of `model`, whose Mul nodes would slow the fp32 layers down.
    """
    assert context.bench is not None
    context.set_status("int8: profiling the layers")
    clone = model.clone()
    pairs = zip(traversal.iter_nodes(model.graph), traversal.iter_nodes(clone.graph), strict=True)
    excluded_clones = {cloned: excluded_nodes[node] for node, cloned in pairs if node in excluded_nodes}
    layers, _ = find_quantizable_layers(clone, static_types, excluded_clones, scheme)
    estimator = Int8ParameterEstimator(clone, layers, excluded_clones, scheme, options, context.target)
    if estimator.layers:
        estimator.calibrate_activations(context, batches[:_PROFILE_CALIBRATION_BATCHES])
    if not estimator.layers:
        return None
    estimator.quantize_weights()
    variants = model.clone(), Int8CandidateBuilder(clone, estimator, (), scheme).build_model(frozenset())
    return measure_layer_profile(clone, estimator.layers, estimator.shapes, variants, context.bench)


def _select_weight_only_tensors(
    model: ir.Model,
    estimator: Int8ParameterEstimator,
    excluded_nodes: Collection[ir.Node],
    context: Context,
    options: Int8,
    scheme: QuantizationScheme,
) -> list[WeightOnlyTensor]:
    layer_nodes = [layer.node for layer in estimator.layers] + [lstm.node for lstm in estimator.lstm_layers]
    handled_nodes = {*excluded_nodes, *layer_nodes}
    if scheme.wide_dtype and estimator.layers:
        handled_nodes.update(estimator.find_static_region(set(estimator.layers)).operands)
    if options.aim == "size":
        return find_weight_only_tensors(model, handled_nodes)
    # The providers without dynamic kernels compile the graph, and read an int8 tensor only through DequantizeLinear.
    is_searched = options.search and context.bench is not None
    return (
        find_embedding_tables(model, handled_nodes) if layer_nodes and is_searched and scheme.supports_dynamic else []
    )


def _search_widths(
    candidates: WholeGraphCandidateBuilder, mac_counts: Mapping[str, int], evaluator: PassEvaluator, split: BatchSplit
) -> GroupSelection:
    """Set the cheapest `candidates.wide_groups` that meet the limits, or all of them if the result fails."""
    groups = candidates.create_width_groups(mac_counts)
    selection = search_excluded_groups(groups, candidates.build_model_with_widths, evaluator, split, calibrated=True)
    candidates.wide_groups = selection.excluded
    return replace(selection, excluded=frozenset())


def _find_unverifiable_nodes(
    model: ir.Model, evaluator: PassEvaluator | None, static_types: Sequence[str]
) -> tuple[dict[ir.Node, AnySkipReason], tuple[Coverage, ...]]:
    """Return the nodes whose int8 error one forward pass on the data does not show, and their coverage records."""
    unexercised = find_quantization_gaps(model, evaluator)
    excluded_nodes: dict[ir.Node, AnySkipReason] = dict(unexercised.fp32_reasons)
    for node in unexercised.unknown_range_nodes if static_types else ():
        if node.op_type in static_types or node.op_type not in MATMUL_OPS:
            excluded_nodes.setdefault(node, Fp32Reason.UNMEASURED_RANGE)
    return excluded_nodes, tuple(unexercised.records)


def _check_holdout_size(evaluator: PassEvaluator, holdout: Sequence[int]) -> str | None:
    """Return why `holdout` is too small to verify a calibrated model, or None if it is large enough."""
    holdout_count = evaluator.count_samples(holdout)
    sample_count = evaluator.count_samples(range(evaluator.batch_count))
    if holdout_count >= _MIN_HOLDOUT_SAMPLES:
        return None
    advice = f"Give at least {2 * _MIN_HOLDOUT_SAMPLES} samples with --data"
    if sample_count > evaluator.batch_count:
        advice += ", and set `data.batch_size` so that they form an even number of equal batches"
    return (
        f"a calibrated model needs a holdout of at least {_MIN_HOLDOUT_SAMPLES} samples, "
        f"and the holdout has {holdout_count} of the {sample_count} samples. {advice}"
    )


def _select_static_op_types(
    model: ir.Model, context: Context, options: Int8, scheme: QuantizationScheme
) -> tuple[str, ...]:
    """Return the operator types to quantize statically. Other matrix products are quantized dynamically."""
    evaluator, target = context.bench, context.target.name
    if scheme.activation_dtype.bitwidth == 16:
        target += f" with {scheme.activation_type} activations"
    has_real_data = evaluator is not None and not evaluator.has_generated_inputs
    if options.mode == "dynamic":
        if not scheme.supports_dynamic:
            message = f"int8: {target} has no kernels for `mode: dynamic`. Use `mode: static`, with real data."
            raise PassError(message, "dynamic_int8_unsupported")
        return ()
    mac_counts = count_macs_by_node(model, {})
    convolution_macs, matmul_macs = (
        sum(mac_counts[node.name or ""] for node in traversal.iter_nodes(model.graph) if traversal.is_op(node, *types))
        for types in (CONVOLUTION_OPS, MATMUL_OPS)
    )
    minor_mac_limit = _MINOR_MAC_FRACTION * (convolution_macs + matmul_macs)
    if options.mode == "static" or not scheme.supports_dynamic:
        requirement = "`mode: static`" if options.mode == "static" else f"int8 on {target}"
    elif convolution_macs and matmul_macs <= minor_mac_limit:
        requirement = "a convolutional network"
    else:
        return CONVOLUTION_OPS if convolution_macs > minor_mac_limit and has_real_data else ()
    if has_real_data:
        return (*CONVOLUTION_OPS, *MATMUL_OPS)
    if options.mode == "auto" and scheme.supports_dynamic and options.aim == "size":
        return ()
    cause = "generated inputs have other ranges. Give" if evaluator else "--no-eval disables it. Remove it, and give"
    message = f"int8: {requirement} needs calibration on real data, and {cause} samples of real inputs with --data."
    raise PassError(message, "calibration_data_required")


def _ensure_min_opset(model: ir.Model, version: int, context: Context) -> tuple[ir.Model, tuple[str, ...]]:
    source_version = model.opset_imports.get("", version)
    try:
        return raise_opset(model, version, context)
    except PassError as error:
        advice = ", or set `per_channel: false`" if source_version >= _DYNAMIC_OPSET else ""
        advice = ", or set `activation_type: uint8`" if version == _16_BIT_OPSET else advice
        message = f"int8 needs opset {version} here, but {error}. Export the model again{advice}."
        raise PassError(message, "opset_too_old") from error
