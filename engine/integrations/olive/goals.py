"""Olive's evaluator, with its goals as limits."""

from collections.abc import Mapping

from .data import record_data_reference
from .recipe_builder import RecipeBuilder
from .target import import_inference_settings, resolve_section
from .workflow import BOOLEAN, STRING, STRING_LIST, WorkflowSection

_GOAL_TYPES = ["threshold", "min-improvement", "max-degradation", "percent-min-improvement", "percent-max-degradation"]
_CENTRAL_STATISTICS = ("avg", "p50")
_SUPPORTED_SUB_TYPES = {
    "accuracy": ("accuracy_score", "accuracy"),  # The names in the backends torch_metrics and huggingface_metrics.
    "latency": _CENTRAL_STATISTICS,
    "throughput": _CENTRAL_STATISTICS,
    "size_on_disk": ("bytes",),
}
_OWN_METRICS_REASON = "Burnish has its own metrics."
_SIGNIFICANT_DIGITS = 6
_INT8_RELATIVE_ERROR = 0.1
_INT8_LIMIT_NOTE = (
    "The workflow has no accuracy goal, and under Burnish's default limit `int8` would leave most layers in fp32. "
    f"So the recipe states `relative_error: {_INT8_RELATIVE_ERROR}`. Replace it by the limit that the model needs."
)


def import_goals(workflow: WorkflowSection, builder: RecipeBuilder) -> None:
    evaluators = workflow.read_section("evaluators", affects_model=False)
    metrics = workflow.read_sections("metrics", nested="user_config", affects_model=False)
    definitions = {metric.require_value("name", STRING): metric for metric in metrics}
    if evaluator := resolve_section(workflow, "evaluator", evaluators):
        evaluator.read_value("name", STRING)
        for metric in _read_metrics(evaluator, definitions):
            _import_metric(metric, builder)
    else:
        for metric in definitions.values():
            metric.omit_section("The workflow has no evaluator.")
    evaluators.omit_remaining_keys("It is not the workflow's evaluator.")


def add_int8_limit(builder: RecipeBuilder) -> None:
    """Olive quantizes every layer. A model that generates keeps its default limits, which suit 8 bits."""
    has_data = builder.data_references or builder.data_path  # A recipe without data may be for --no-eval.
    if has_data and builder.find_pass_options("int8") is not None and not (builder.accuracy or builder.task):
        builder.accuracy["relative_error"] = _INT8_RELATIVE_ERROR
        builder.notes.append(_INT8_LIMIT_NOTE)


def _read_metrics(evaluator: WorkflowSection, definitions: Mapping[str, WorkflowSection]) -> list[WorkflowSection]:
    """The metrics are either inline, or names of the workflow's `metrics`."""
    if not definitions:
        return evaluator.read_sections("metrics", nested="user_config")
    names = evaluator.read_value("metrics", STRING_LIST, [])
    if unknown := [name for name in names if name not in definitions]:
        raise evaluator.create_error(f"no entry of `metrics` has the name {unknown[0]!r}")
    return [definitions[name] for name in names]


def _import_metric(metric: WorkflowSection, builder: RecipeBuilder) -> None:
    kind = metric.require_value("type", STRING).lower()
    name = metric.read_value("name", STRING, kind)
    if kind not in _SUPPORTED_SUB_TYPES:
        metric.omit_section(f"Burnish runs none of Olive's scripts. Write {name} as `accuracy.custom`.")
        return
    record_data_reference(metric, builder, calibrates=False)
    builder.io_binding |= metric.read_value("io_bind", BOOLEAN, False)
    import_inference_settings(metric.read_section("inference_settings").read_section("onnx"), builder)
    metric.omit_if_set("backend", reason=_OWN_METRICS_REASON, unless="torch_metrics")
    for sub_metric in metric.read_sections("sub_types"):
        if (sub_type := sub_metric.require_value("name", STRING)).lower() not in _SUPPORTED_SUB_TYPES[kind]:
            sub_metric.omit_section(f"Burnish has no limit on {sub_type}.")
            continue
        # These rank the candidates of a search, which is listed itself.
        sub_metric.read_value("priority", {"type": "integer"})
        is_maximized = kind in ("accuracy", "throughput")
        sub_metric.omit_if_set("higher_is_better", reason=_OWN_METRICS_REASON, unless=is_maximized)
        sub_metric.omit_if_set("metric_config", reason=_OWN_METRICS_REASON)
        if (goal := sub_metric.read_section("goal")).entries:
            _import_goal(kind, goal, builder)


def _import_goal(metric: str, goal: WorkflowSection, builder: RecipeBuilder) -> None:
    kind = goal.require_value("type", {"type": "string", "enum": _GOAL_TYPES})
    value = goal.require_value("value", {"type": "number", "minimum": 0})
    gain = (value if kind.endswith("improvement") else -value) / (100 if kind.startswith("percent") else 1)
    is_relative = kind.startswith("percent") or (kind != "threshold" and value == 0)
    if metric == "accuracy" and kind != "threshold" and gain <= 0:
        _tighten_upper_limit(builder.accuracy, "top1_drop", min(abs(gain), 1))
        if is_relative and gain:
            reason = "`top1_drop` is a fraction of all samples, not of the correct ones, so the limit is looser."
            goal.omit_key("type", reason)
    elif metric == "latency" and kind == "threshold" and value > 0:
        _tighten_upper_limit(builder.latency, "max_ms", value)
    elif is_relative and ((metric == "latency" and gain < 1) or (metric == "throughput" and gain > -1)):
        speedup = 1 / (1 - gain) if metric == "latency" else 1 + gain
        speedup = float(f"{speedup:.{_SIGNIFICANT_DIGITS}g}")
        builder.latency["min_speedup"] = max(speedup, builder.latency.get("min_speedup", 0))
    else:
        goal.omit_section(f"Burnish has no limit like {kind} {value} on {metric}.")


def _tighten_upper_limit(limits: dict[str, float], key: str, value: float) -> None:
    limits[key] = min(float(f"{value:.{_SIGNIFICANT_DIGITS}g}"), limits.get(key, value))
