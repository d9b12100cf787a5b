from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish.passes.fix_shapes import FixShapes
from support.cleanup import RandomGraphBuilder, run_checked_cleanup
from support.models import apply_pass, list_op_types, parse_model, random_normal, run_on_cpu

SIZES = [(7, 11), (2, 3), (1, 1), (4, 4), (0, 3), (2, 0)]


def find_runnable_feeds(proto):
    for index, (first, second) in enumerate(SIZES):
        feed = {"x": random_normal(index, first, second, 4, scale=3)}
        with suppress(Exception):
            run_on_cpu(proto, feed)
            yield feed


@pytest.mark.parametrize("seed", range(120))
def test_a_random_graph_keeps_its_results_at_every_size_that_it_runs_at(seed):
    proto = RandomGraphBuilder(seed).build_model()
    feeds = list(find_runnable_feeds(proto))
    assert feeds
    assert len(run_checked_cleanup(proto, feeds).model.graph) <= len(proto.graph.node)


@pytest.mark.parametrize("seed", range(120, 150))
def test_with_fixed_inputs_every_shape_is_known_and_folds(seed):
    proto, feed = RandomGraphBuilder(seed).build_model(), {"x": random_normal(seed, 7, 11, 4, scale=3)}
    fixed = apply_pass(FixShapes(sizes={"A": 7, "B": 11}), proto).model
    assert [value.shape for value in fixed.graph.outputs] == [array.shape for array in run_on_cpu(proto, feed).values()]
    assert "Shape" not in list_op_types(run_checked_cleanup(ir.to_proto(fixed), [feed]).model)


@pytest.mark.parametrize("seed", range(150, 180))
def test_a_random_graph_is_cleaned_as_a_branch_and_with_a_constant_input(seed):
    source = RandomGraphBuilder(seed).build_model()
    branch, x = source.graph, random_normal(seed, 7, 11, 4, scale=3)
    del branch.input[:]
    proto = parse_model("g (float[A,B,4] x, bool pick) => () {}", opset=source.opset_import[0].version, ir_version=10)
    for info in branch.output:
        proto.graph.output.add(name=f"outer_{info.name}", type=info.type)
    names = [info.name for info in proto.graph.output]
    proto.graph.node.append(onnx.helper.make_node("If", ["pick"], names, then_branch=branch, else_branch=branch))
    run_checked_cleanup(proto, [{"x": x, "pick": np.array(True)}])

    del proto.graph.input[:]
    proto.graph.initializer.extend(map(onnx.numpy_helper.from_array, (x, np.array(False)), ("x", "pick"), strict=False))
    assert "If" not in list_op_types(run_checked_cleanup(proto, [{}]).model)
