"""The verdict covers sizes, batches and session options that the data does not."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import burnish
from support.engine import (
    FAST_LATENCY_SECTION,
    create_dense_model,
    invoke_cli,
    run_recipe,
    save_arrays,
    save_model,
    write_recipe,
)
from support.models import parse_model, random_normal

PASS_TEMPLATE = """
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

import burnish


@dataclass(frozen=True, kw_only=True)
class Edit(burnish.Pass):
    name = "edit"
    exact = {exact}

    def get_objectives(self):
        return frozenset({objectives})

    def run(self, model, context):
        {body}
        return burnish.Outcome(model, changed=True, summary="edited")
"""


def write_pass(body, *, exact=True, objectives=()):
    Path("edit.py").write_text(PASS_TEMPLATE.format(body=body, exact=exact, objectives=objectives), encoding="utf-8")
    return "edit.py:Edit"


def build_mean_model(divisor):
    """The mean over `length`, whose divisor is `count` (read from the shape) or the constant `eight`."""
    text = f"""g (float[1,length,4] x) => (float[1,4] y) {{
        size = Shape <start = 1, end = 2> (x)
        count = Cast <to = 1> (size)
        total = ReduceSum <keepdims = 0> (x, axes)
        y = Div(total, {divisor})
    }}"""
    return parse_model(text, axes=np.array([1]), eight=np.float32(8))


def run_compare(source, candidate, feeds, **keywords):
    paths = save_model(source, "source.onnx"), save_model(candidate, "candidate.onnx")
    return burnish.compare(*paths, feeds=feeds, simulate=True, **keywords)


def test_a_candidate_that_is_right_at_one_size_only_fails():
    feeds = [{"x": random_normal(seed, 1, 8, 4)} for seed in range(4)]
    report = run_compare(build_mean_model("count"), build_mean_model("eight"), feeds)
    assert report.verdict == "failed"
    assert [(check.metric, check.over) for check in report.result.accuracy.failed_checks] == [
        ("relative_error", "coverage")
    ]
    assert [(entry.kind, entry.status) for entry in report.result.coverage] == [("axis_size", "exercised")]
    assert run_compare(build_mean_model("count"), build_mean_model("count"), feeds).passed


def test_the_declared_maximum_is_run():
    source = parse_model("g (float[1,length] x) => (float[1,length] y) { y = CumSum(x, axis) }", axis=np.array(1))
    capped = "g (float[1,length] x) => (float[1,length] y) { sums = CumSum(x, axis) y = Min(sums, cap) }"
    candidate = parse_model(capped, axis=np.array(1), cap=np.float32(100))
    feeds = [{"x": np.abs(random_normal(length, 1, length))} for length in (8, 12, 16, 20)]
    assert run_compare(source, candidate, feeds).passed
    target = {"provider": "cpu", "shapes": {"length": [1, 16, 512]}}
    assert run_compare(source, candidate, feeds, target=target).verdict == "failed"


def test_a_declared_maximum_that_is_too_large_is_not_allocated():
    feeds = [{"x": random_normal(seed, 1, 8, 4)} for seed in range(4)]
    target = {"provider": "cpu", "shapes": {"length": [8, 8, 2**40]}}
    report = run_compare(build_mean_model("count"), build_mean_model("count"), feeds, target=target)
    assert report.passed
    assert "length = 4194304" in report.result.coverage[0].text


def test_a_scale_that_couples_the_samples_of_a_batch_fails():
    source = parse_model("g (float[batch,64] x) => (float[batch,64] y) { y = Identity(x) }")
    candidate = parse_model("""g (float[batch,64] x) => (float[batch,64] y) {
        levels, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(levels, scale, zero)
    }""")
    feeds = [{"x": random_normal(seed, 1, 64, scale=10.0 ** (seed % 3))} for seed in range(12)]
    report = run_compare(source, candidate, feeds, accuracy={"relative_error": 0.03})
    assert [check.over for check in report.result.accuracy.failed_checks] == ["coverage"]
    assert [entry.kind for entry in report.result.coverage] == ["mixed_batch"]


def test_an_exact_pass_that_fixes_the_batch_size_fails():
    save_model(
        parse_model(
            "g (float[batch,32] x) => (float[batch,4,8] y) { y = Reshape(x, shape) }", shape=np.array([-1, 4, 8])
        )
    )
    step = write_pass('model.graph.initializers["shape"].const_value = ir.tensor(np.array([1, 4, 8]))')
    assert run_recipe(passes=[step]).verdict == "failed"


def test_an_axis_that_the_source_cannot_resize_is_reported():
    model = parse_model(
        "g (float[1,length] x) => (float[1,length] y) { y = Add(x, positions) }", positions=random_normal(0, 8)
    )
    report = run_compare(model, model, [{"x": random_normal(seed, 1, 8)} for seed in range(2)])
    assert report.passed
    assert [entry.status for entry in report.result.coverage] == ["not_covered"]


@pytest.mark.parametrize("simulate", [False, True])
def test_a_quantized_model_is_evaluated_with_the_default_fusions(simulate):
    """The runtime fuses this pattern into integer kernels, which may saturate."""
    text = """g (float[8,64] x) => (float[8,64] y) {
        levels = QuantizeLinear(x, scale, zero)
        rounded = DequantizeLinear(levels, scale, zero)
        weight = DequantizeLinear(w, scale)
        y = MatMul(rounded, weight)
    }"""
    weights = np.full((64, 64), 127, np.int8)
    candidate = save_model(parse_model(text, scale=np.float32(1 / 255), zero=np.uint8(0), w=weights), "candidate.onnx")
    source = save_model(
        parse_model("g (float[8,64] x) => (float[8,64] y) { y = MatMul(x, w) }", w=weights / np.float32(255))
    )
    feed = {"x": np.random.default_rng(0).random((8, 64), np.float32)}
    report = burnish.compare(
        source, candidate, feeds=feed, simulate=simulate, overrides={"latency": FAST_LATENCY_SECTION}
    )

    expected, actual = (onnxruntime.InferenceSession(path).run(None, feed)[0] for path in (source, candidate))
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert report.result.accuracy.relative_error.worst == pytest.approx(errors.max(), rel=1e-3)


def test_a_pass_that_aims_at_size_is_undone_if_the_model_grows():
    body = 'model.graph.initializers["unused"] = ir.val("unused", const_value=ir.tensor(np.ones(999), name="unused"))'
    step = write_pass(body, objectives={"size"})
    assert run_recipe(passes=[step]).rows[-1].status == "undone"
    assert run_recipe(passes=[{step: {"keep_if": "always"}}]).rows[-1].status == "changed"


@pytest.mark.reverts_slowdowns
def test_a_pass_that_aims_at_speed_is_undone_if_the_model_is_slower():
    """The pass makes the model loop 20,000 times instead of once."""
    text = """g (float[4] x) => (float[4] y) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[4] a) => (bool more, float[4] b) {
            more = Identity(go)
            b = Abs(a)
        }>
    }"""
    save_model(parse_model(text, count=np.array(1)))
    save_arrays(x=random_normal(0, 4))
    body = 'model.graph.initializers["count"].const_value = ir.tensor(np.array(20000))'
    report = run_recipe(passes=[write_pass(body, objectives={"speed"})], data="data.npz")
    assert (report.rows[-1].status, report.verdict) == ("undone", "passed")


def test_a_target_that_takes_no_node_is_exit_3_under_simulate():
    save_model(parse_model("g (float[batch,32] x) => (int64[2,count] y) { y = NonZero(x) }"))
    assert invoke_cli("run", write_recipe(target="coreml"), "--simulate").exit_code == 3


def test_the_default_target_fails_a_kernel_that_is_faulty_on_any_device():
    text = "g (float[1,2,length] x) => (float[1,2,size] y) { y = ConvTranspose <strides = [2]> (x, w) }"
    save_model(parse_model(text, w=random_normal(0, 2, 2, 4)))
    save_arrays(x=random_normal(1, 4, 2, 16))
    options = {"passes": [{"fp16": {"force_ops": ["ConvTranspose"]}}]}
    assert invoke_cli("run", write_recipe(**options), "--simulate").exit_code == 1
    assert invoke_cli("run", write_recipe(target="cuda", **options), "--simulate").exit_code == 0


def test_an_exception_in_a_built_in_pass_is_an_internal_error(monkeypatch):
    save_model(create_dense_model())
    monkeypatch.setattr(burnish.passes.Cleanup, "run", lambda *arguments: 1 / 0)
    with pytest.raises(burnish.BurnishError, match="bug in Burnish") as caught:
        run_recipe()
    assert not isinstance(caught.value, burnish.PassError)
