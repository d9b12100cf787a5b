"""Made-up reports with every part filled in, for tests of how reports are drawn."""

import math
from dataclasses import replace

from burnish.engine.results import profile as timings
from burnish.engine.results.divergence import Divergence, LayerDivergence
from burnish.engine.results.measurements import (
    Accuracy,
    EquivalenceResult,
    ExecutionInfo,
    LabelAccuracy,
    Latency,
    LatencyComparison,
    LatencyStatistics,
    LimitCheck,
    MetricSummary,
    OutputAccuracy,
    WorstSample,
)
from burnish.engine.results.placement import Placement
from burnish.engine.results.records import DatasetInfo, PipelineTrial, Report, Row, TargetInfo, compute_verdict
from burnish.passes.base import Finding
from burnish.passes.context import Speedup

PROVIDER = "CUDAExecutionProvider"
MEASURED_AT = "2026-03-04T05:06:07+00:00"
MARKUP = "</td></style></svg>\"'><script>document.title='ran'</script><img src=x><b data-injected>{{7*7}}&amp;"


def create_accuracy_record(error, transform_text=str, *, image_path=None, method="run"):
    passed = error <= 0.01
    check_text = transform_text(
        f"relative_error of 'logits' is {error:.3g} on the worst sample; the limit is at most 0.01"
    )
    return Accuracy(
        ExecutionInfo(
            PROVIDER if method == "run" else "CPUExecutionProvider",
            method,
            None if method == "run" else transform_text("sums"),
        ),
        64,
        (
            OutputAccuracy(
                transform_text("logits"),
                {transform_text("cosine"): MetricSummary(1, 1, 1), "relative_error": MetricSummary(*[error] * 3)},
            ),
        ),
        (
            LimitCheck(
                transform_text("logits"), "relative_error", "worst", error, 0.01, error / 0.01, passed, True, check_text
            ),
        ),
        LabelAccuracy(transform_text("logits"), 0.75, 0.765625, 2, 1, -0.07, 0.04, 0.9, 0.9),
        tuple(
            WorstSample(transform_text(f"sample {n}"), n, error / (n + 1), image_path, 3, 3, 3 + (n == 0))
            for n in range(3)
        ),
    )


def create_latency_record(median, transform_text=str, *, baseline=None):
    def create_timing(median_ms):
        return LatencyStatistics(
            median_ms, 1.1 * median_ms, 1.4 * median_ms, 50, tuple(median_ms * (0.9 + n / 100) for n in range(21))
        )

    ratio = baseline and baseline / median
    comparison = LatencyComparison(
        create_timing(median),
        baseline and create_timing(baseline),
        ratio and Speedup(ratio, 0.97 * ratio, 1.03 * ratio),
        tuple(ratio * (0.9 + n / 100) for n in range(21)) if ratio else (),
    )
    return Latency(
        PROVIDER, transform_text("image float32[1, 3, 224, 224]"), 120.0, 30.0, comparison, None, MEASURED_AT
    )


def create_divergence_record(names, transform_text=str):
    """The error jumps a third of the way along, and one tensor overflows at two thirds."""
    jump, overflow = len(names) // 3, 2 * len(names) // 3
    errors = [(1e-2 if n >= jump else 1e-4) * (2 + math.sin(n)) if n % 11 != 5 else None for n in range(len(names))]
    layers = [
        LayerDivergence(name, transform_text("Mul"), f"{name}_out", errors[n], n == overflow)
        for n, name in enumerate(names)
    ]
    return Divergence(tuple(layers), layers[overflow], layers[jump])


def create_profile_record(names, max_mean_ms, transform_text=str):
    def create_timing(name, time):
        return timings.ProfileEntry(name, transform_text("Conv"), PROVIDER, 1, time, 0.0, time, time, time, time)

    nodes = tuple(create_timing(name, max_mean_ms / (n + 1)) for n, name in enumerate(names))
    total = sum(node.mean_ms for node in nodes) + max_mean_ms / 2
    operators, unassigned = (
        (create_timing(transform_text("Conv"), total),),
        (create_timing(transform_text("Memcpy"), max_mean_ms / 2),),
    )
    return timings.Profile(
        20, 1.1 * total, total, nodes, operators, unassigned=unassigned, notes=(transform_text("a profile's note"),)
    )


def create_trial_records(transform_text=str):
    return (
        PipelineTrial(name="source", size_bytes=102_000_000, error=0.0, median_ms=8.0, within_limits=True),
        PipelineTrial(
            name=transform_text("cleanup"), size_bytes=101_000_000, error=0.0, median_ms=7.9, within_limits=True
        ),
        PipelineTrial(
            name=transform_text("cleanup, fp16"),
            size_bytes=51_000_000,
            error=0.002,
            median_ms=4.0,
            speedup=Speedup(2, 1.9, 2.1),
            within_limits=True,
            chosen=True,
        ),
        PipelineTrial(
            name=transform_text("cleanup, int8"),
            size_bytes=26_000_000,
            error=0.04,
            median_ms=2.5,
            speedup=Speedup(3.2, 3.1, 3.3),
            needs=(transform_text("accuracy.relative_error=0.04"),),
        ),
        PipelineTrial(
            name=transform_text("plain fp16"),
            size_bytes=51_000_000,
            error=math.inf,
            median_ms=3.9,
            note=transform_text("it overflows"),
        ),
        PipelineTrial(name=transform_text("tune"), note=transform_text("out of time")),
    )


def create_report_from_rows(rows, transform_text=str, **changes):
    data = changes.pop("data", DatasetInfo(transform_text("64 labelled samples"), 64, False, True))
    report = Report(
        verdict=compute_verdict(tuple(rows), data),
        name=transform_text("resnet"),
        model=transform_text("models/resnet.onnx"),
        target=TargetInfo("cuda", PROVIDER, transform_text("A graphics card")),
        data=data,
        rows=tuple(rows),
        output=transform_text("out/resnet"),
        files=(transform_text("model.onnx"),),
        recipe=transform_text("passes: [cleanup, fp16]"),
        environment={"burnish": "0.1.0", transform_text("processor"): transform_text("A processor")},
        created=MEASURED_AT,
    )
    return replace(report, **changes)


def create_full_report(transform_text=str, *, nodes=30, error=0.002, image_path=None):
    """`text` is applied to every string that could come from a user's model, data or recipe."""
    names = tuple(transform_text(f"/encoder/layer.{n // 10}/attention/output/Mul_{n}") for n in range(nodes))
    fp16_accuracy = create_accuracy_record(error, transform_text, image_path=image_path)
    rows = [
        Row(
            name="source",
            kind="source",
            status="measured",
            size_bytes=102_000_000,
            nodes=nodes,
            accuracy=create_accuracy_record(1e-6, transform_text),
            latency=create_latency_record(8.0, transform_text),
            profile=create_profile_record(names, 0.8, transform_text),
        ),
        Row(
            name=transform_text("cleanup"),
            kind="exact",
            status="changed",
            summary=transform_text("folded 3 constants"),
            size_bytes=101_000_000,
            nodes=nodes,
            accuracy=create_accuracy_record(1e-6, transform_text),
            exactness=EquivalenceResult(0.0, 1e-5),
            latency=create_latency_record(7.9, transform_text, baseline=8.0),
            cached=True,
        ),
        Row(
            name=transform_text("conv_transpose"), kind="exact", status="undone", summary=transform_text("no clear win")
        ),
        Row(
            name=transform_text("fp16"),
            kind="lossy",
            status="changed",
            summary=transform_text("most nodes in fp16"),
            size_bytes=51_000_000,
            nodes=nodes,
            counts={transform_text("casts_added"): 4},
            shares={transform_text("weight_bytes"): 0.98},
            findings=(
                Finding(transform_text("Kept in fp32: their values pass 65,504"), names),
                Finding(transform_text("Inputs stay fp32")),
            ),
            notes=(transform_text("a pass's note"),),
            failures=tuple(check.text for check in fp16_accuracy.failed_checks),
            accuracy=fp16_accuracy,
            unseen=fp16_accuracy,
            latency=create_latency_record(4.0, transform_text, baseline=8.0),
            placement=Placement(
                PROVIDER,
                transform_text("A graphics card"),
                nodes - nodes // 5,
                names[: nodes // 5],
                2,
                (transform_text("shapes"),),
            ),
            divergence=create_divergence_record(names, transform_text),
            profile=create_profile_record(names, 0.3, transform_text),
        ),
        Row(name=transform_text("compile"), kind="exact", status="unchanged" if error <= 0.01 else "not_run"),
    ]
    return create_report_from_rows(
        rows, transform_text, trials=create_trial_records(transform_text), notes=(transform_text("A note on the run."),)
    )
