"""What `auto` keeps, given the timings. The timings are scripted, since real ones would make these tests flaky."""

import pytest

from burnish.passes.base import BurnishError
from burnish.passes.context import Speedup
from burnish.passes.conv_transpose import ConvTranspose
from burnish.passes.conv_transpose.autotune import MAX_TRIALS
from support.conv_transpose import assert_same_outputs, create_feed, create_target
from support.models import NoEvalContext, list_op_types, parse_model, random_normal, to_ir


def create_chain(count, attributes="strides = [2], pads = [1, 1]"):
    lines = [f'["up{i}"] v{i + 1} = ConvTranspose <{attributes}> (v{i}, w)' for i in range(count)]
    text = f"g (float[1, 2, 3] v0) => (float[1, 2, n] v{count}) {{ {' '.join(lines)} }}"
    return parse_model(text, w=random_normal(0, 2, 2, 4, scale=0.4))


class StubEvaluator:
    """The model takes 10 seconds, plus what `costs` gives for each node that has become a Conv."""

    is_on_target = True

    def __init__(self, costs, seconds=None):
        self.costs, self.seconds, self.timings = costs, seconds or {}, 0

    def profile_nodes(self, model):
        return self.seconds

    def measure_speedup(self, model, over, settings=None):
        self.timings += 1
        ratio = self.time(over) / self.time(model)
        return Speedup(ratio, ratio - 0.02, ratio + 0.02)

    def time(self, model):
        return 10 + sum(self.costs.get(node.name, 1) for node in model.graph if node.op_type == "Conv")


def run_auto_mode(proto, bench, name="cpu"):
    context = NoEvalContext(create_target(name))
    context.bench = bench
    return ConvTranspose().run(to_ir(proto), context)


def list_converted_nodes(outcome):
    return [node.name for node in outcome.model.graph if node.op_type == "Conv"]


def test_a_faster_decomposition_is_kept_with_its_figure():
    proto = create_chain(2)
    outcome = run_auto_mode(proto, StubEvaluator({"up0": -1, "up1": -1}))
    assert outcome.counts == {"subpixel": 2, "left": 0}
    assert "1.25x (95% CI 1.23 to 1.27) on cpu" in outcome.findings[0].text
    assert_same_outputs(outcome.model, proto, create_feed(proto))


def test_a_slower_decomposition_or_one_within_the_noise_is_not_kept():
    for cost in (1, -0.05):
        outcome = run_auto_mode(create_chain(2), StubEvaluator({"up0": cost, "up1": cost}))
        assert not outcome.changed
        assert list_op_types(outcome.model) == ["ConvTranspose"] * 2
        assert all(
            "with the subpixel decomposition the whole model ran at" in finding.text for finding in outcome.findings
        )


def test_a_single_node_rewrite_is_kept_if_rewriting_all_is_slower():
    outcome = run_auto_mode(create_chain(3), StubEvaluator({"up0": 2, "up1": -1, "up2": 2}))
    assert list_converted_nodes(outcome) == ["up1"]


def test_the_benchmarks_are_bounded_and_go_to_the_slowest_nodes():
    bench = StubEvaluator({"up11": -1}, {f"up{i}": i for i in range(12)})
    assert list_converted_nodes(run_auto_mode(create_chain(12), bench)) == ["up11"]
    assert bench.timings == MAX_TRIALS + 1


def test_a_speedup_that_does_not_repeat_is_dropped():
    class Lucky(StubEvaluator):
        def measure_speedup(self, model, over, settings=None):
            self.timings += 1
            return Speedup(1.1, 1.05, 1.15) if self.timings == 1 else Speedup(1, 0.98, 1.02)

    outcome = run_auto_mode(create_chain(1), Lucky({}))
    assert not outcome.changed
    assert "benchmarked again" in outcome.findings[0].text


def test_nodes_that_take_no_time_are_not_benchmarked():
    bench = StubEvaluator({}, {"up0": 0.001, "other": 1})
    assert "under 1%" in run_auto_mode(create_chain(1), bench).findings[0].text
    assert bench.timings == 0


def test_a_refused_node_is_rewritten_even_if_no_decomposition_is_faster():
    outcome = run_auto_mode(
        create_chain(1, "strides = [2], pads = [1, 1], output_padding = [1]"), StubEvaluator({}), "coreml"
    )
    assert outcome.counts == {"explicit": 1, "left": 0}


def test_a_trial_that_the_target_fails_on_is_reported_and_dropped():
    class Failing(StubEvaluator):
        def measure_speedup(self, model, over, settings=None):
            raise BurnishError("out of memory")

    outcome = run_auto_mode(create_chain(1), Failing({}))
    assert not outcome.changed
    assert "(out of memory)" in outcome.findings[0].text


def test_nothing_is_benchmarked_off_the_target():
    bench = StubEvaluator({"up0": -5})
    bench.is_on_target = False
    outcome = run_auto_mode(create_chain(1), bench)
    assert (outcome.changed, bench.timings) == (False, 0)
    assert "Not benchmarked" in outcome.notes[0]


def test_a_decomposition_with_many_times_the_macs_is_not_benchmarked():
    bench = StubEvaluator({})
    run_auto_mode(create_chain(1, "strides = [4]"), bench)
    assert bench.timings == 2
    bench = StubEvaluator({})
    run_auto_mode(create_chain(1, "strides = [12]"), bench)
    assert bench.timings == 1


@pytest.mark.parametrize(
    ("mode", "attributes"),
    [
        ("subpixel", "strides = [12000, 12000]"),
        ("subpixel", "strides = [1000000000000, 1]"),
        ("explicit", "output_shape = [1000000000000, 3]"),
    ],
)
def test_a_decomposition_that_needs_an_oversized_constant_is_declined(mode, attributes):
    text = f"g (float[1,2,h,1] x) => (float[1,2,?,?] y) {{ y = ConvTranspose <{attributes}> (x, w) }}"
    outcome = ConvTranspose(mode=mode).run(to_ir(parse_model(text, w=random_normal(0, 2, 2, 3, 3))), NoEvalContext())
    assert not outcome.changed
    assert "the limit is 4,194,304" in outcome.findings[0].text
