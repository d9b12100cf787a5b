"""The switched simulation gives the outputs of the rebuilt and simulated model, for any assignment."""

import numpy as np
import pytest

from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.context import TrialResult
from burnish.passes.fp16 import Fp16
from burnish.passes.fp16.convert import apply_precision_plan
from burnish.passes.fp16.measured_search import SwitchedEvaluator
from burnish.passes.fp16.planner import PrecisionPlanner
from burnish.passes.fp16.static_analysis import run_static_analysis
from burnish.passes.graph import traversal
from burnish.passes.precision.coverage import find_coverage_gaps
from burnish.passes.precision.node_overrides import resolve_node_overrides
from burnish.passes.precision.preparation import inline_local_functions, prepare_model
from burnish.passes.simulation import simulate_rounding
from support.fp16 import FP16_ACCUMULATION_TARGET, as_int64, create_matmul_model, create_row_feed, create_weight
from support.fp16_graphs import GRAPHS
from support.models import NoEvalContext, random_normal, run_on_cpu, to_ir

SUMS_IN_FP32 = TargetCapabilities(name="device", computes_fp16=True)

OPERATIONS = [
    "{y} = MatMul({a}, w)",
    "{y} = Gemm <transB = 1> ({a}, v, bias)",
    "{y} = Add({a}, {b})",
    "{y} = Mul({a}, {a})",
    "{y} = Mul({a}, gain)",
    "{y} = Add({a}, table)",
    "{y} = Relu({a})",
    "{y} = Max({a}, {b})",
    "{y} = Sigmoid({a})",
    "{y} = Softmax({a})",
    """{y} = If(go) <then_branch = then_{y} () => (float[6,16] t_{y}) {{ p_{y} = MatMul({a}, v)
        t_{y} = Add(p_{y}, {b}) }}, else_branch = else_{y} () => (float[6,16] e_{y}) {{ e_{y} = MatMul({b}, w) }}>""",
    """{y} = Loop(two, go, {a}) <body = body_{y} (int64 i_{y}, bool c_{y}, float[6,16] s_{y})
        => (bool d_{y}, float[6,16] t_{y}) {{ d_{y} = Identity(c_{y})
        p_{y} = Add(s_{y}, {b})
        t_{y} = MatMul(p_{y}, w) }}>""",
]


class OutputRecorder:
    """Records the outputs of the switched model."""

    def __init__(self, feed):
        self.feed, self.models, self.outputs = feed, [], []

    def evaluate_switched(self, model, switches, batches):
        self.models.append(model)
        self.outputs.append(run_with_input_types(model, self.feed | switches))
        return TrialResult(0, 0)


def run_with_input_types(model, feed):
    dtypes = {value.name: value.dtype.numpy() for value in model.graph.inputs}
    return run_on_cpu(
        model, {name: x.astype(dtypes[name]) if isinstance(x, np.ndarray) else x for name, x in feed.items()}
    )


def create_random_graph(random, opset):
    values, lines = ["x", "h"], []
    for index in range(10):
        first, second = values[-1], random.choice(values)
        values.append("y" if index == 9 else f"value{index}")
        lines.append(random.choice(OPERATIONS).format(y=values[-1], a=first, b=second))
    constants = {
        "v": create_weight(2),
        "bias": random_normal(3, 16),
        "gain": np.float32(0.7),
        "table": random_normal(4, 6, 16),
    }
    return create_matmul_model("\n".join(lines), opset=opset, go=np.array(True), two=as_int64(2), **constants)


def compare_assignments(proto, feed, target, random, options):
    """Assert equal outputs for extreme and random assignments, and return the evaluator and its pass_evaluator."""
    source = to_ir(proto)
    model = inline_local_functions(source)
    overrides = resolve_node_overrides(options, source, model, options.force_ops, options.force_nodes)
    prepare_model(model)
    planner = PrecisionPlanner(
        model,
        run_static_analysis(model, NoEvalContext(target), find_coverage_gaps(model, None)),
        overrides,
        None,
        convert_graph_io=not options.keep_io_types,
    )
    group_names = [unit.name for unit in planner.create_compute_groups(accumulates=target.accumulates_fp16)]
    pass_evaluator = OutputRecorder(feed)
    evaluator = SwitchedEvaluator(model, planner.create_decision, frozenset(group_names), pass_evaluator, target)
    for fraction in (0, 0.3, 0.6, 1):
        assignment = frozenset(name for name in group_names if random.random() < fraction)
        rebuilt = model.clone()
        apply_precision_plan(rebuilt, planner.create_decision(assignment).plan)
        evaluator.evaluate_assignment(assignment, (0,))
        actual = pass_evaluator.outputs[-1]
        for name, expected in run_with_input_types(simulate_rounding(rebuilt, target), feed).items():
            # A prepacked weight changes the last fp32 bit of a sum. One fp16 rounding is 500 times as large.
            tolerance = 1e-6 * np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=0)
            np.testing.assert_allclose(actual[name], expected, 0, tolerance, err_msg=f"excluded: {sorted(assignment)}")
    assert all(each is pass_evaluator.models[0] for each in pass_evaluator.models)
    return evaluator, pass_evaluator


@pytest.mark.parametrize("seed", range(24))
def test_random_graphs_with_subgraphs_match_the_rebuilt_model(seed):
    random = np.random.default_rng(seed)
    proto = create_random_graph(random, opset=[10, 13, 17, 21][seed % 4])
    options = [Fp16(), Fp16(keep_io_types=False), Fp16(force_nodes=("first",))][seed % 3]
    compare_assignments(
        proto, create_row_feed(), SUMS_IN_FP32 if seed % 5 == 0 else FP16_ACCUMULATION_TARGET, random, options
    )


@pytest.mark.parametrize("name", GRAPHS)
def test_hard_graphs_match_the_rebuilt_model(name):
    compare_assignments(*GRAPHS[name](), FP16_ACCUMULATION_TARGET, np.random.default_rng(0), Fp16())


def test_a_weight_is_stored_once_and_accumulation_runs_only_in_a_branch():
    proto = create_matmul_model("y = MatMul(h, v)", w=create_weight(1, 16, 64), v=create_weight(2, 64, 16))
    switched = compare_assignments(
        proto, create_row_feed(), FP16_ACCUMULATION_TARGET, np.random.default_rng(0), Fp16()
    )[1].models[0]
    assert len(traversal.get_large_initializers(switched)) == 2
    assert {node.op_type for node in switched.graph} <= {"Split", "If", "Cast", "MatMul"}


def test_each_draw_gives_other_errors_of_the_same_size():
    proto = create_matmul_model("y = MatMul(h, v)", w=create_weight(1, 16, 64), v=create_weight(2, 64, 16))
    evaluator, pass_evaluator = compare_assignments(
        proto, create_row_feed(), FP16_ACCUMULATION_TARGET, np.random.default_rng(0), Fp16()
    )
    all_excluded = pass_evaluator.outputs[-1]["y"]
    evaluator.with_draw_count(4).evaluate_assignment(frozenset(), (0,))
    errors = np.array([(outputs["y"] - all_excluded).ravel() for outputs in pass_evaluator.outputs[-4:]])
    np.testing.assert_allclose(errors.std(axis=1), errors.std(), rtol=0.3)
    assert np.abs(np.corrcoef(errors) - np.eye(4)).max() < 0.5
