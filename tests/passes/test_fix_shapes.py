import re

import onnx_ir as ir
import pytest

from burnish.passes.base import PassError
from burnish.passes.fix_shapes import FixShapes
from support.cleanup import assert_same_results, make_int64_array, run_checked_cleanup
from support.models import apply_pass, list_op_types, parse_model, random_normal

TEXT = """g (float[batch,time,4] x, float[batch,?] mask) => (float[rows,4] y, float[batch,width] z, int64[2,found] at) {
    s = Shape(x) b = Gather(s, first) t = Gather(s, second) n = Mul(b, t) size = Concat <axis = 0> (n, four)
    y = Reshape(x, size)
    z = Concat <axis = 1> (mask, mask)
    at = NonZero(mask)
}"""


def create_model():
    return parse_model(TEXT, first=make_int64_array(0), second=make_int64_array(1), four=make_int64_array(4))


def get_io_shapes(outcome):
    graph = outcome.model.graph
    return {value.name: str(value.shape) for value in (*graph.inputs, *graph.outputs)}


def test_an_axis_is_fixed_by_name_and_the_others_stay_dynamic():
    outcome = apply_pass(FixShapes(sizes={"batch": 2}), create_model())
    assert get_io_shapes(outcome) == {
        "x": "[2,time,4]",
        "mask": "[2,None]",
        "y": "[rows,4]",
        "z": "[2,width]",
        "at": "[2,found]",
    }
    assert "The input 'x' is still dynamic: [2, time, 4]." in [finding.text for finding in outcome.findings]


def test_inputs_are_fixed_whole_and_the_outputs_follow():
    outcome = apply_pass(FixShapes(sizes={"x": (2, 3, 4), "mask": (2, 5)}), create_model())
    assert get_io_shapes(outcome) == {"x": "[2,3,4]", "mask": "[2,5]", "y": "[6,4]", "z": "[2,10]", "at": "[2,found]"}
    assert_same_results(
        create_model(), outcome.model, [{"x": random_normal(0, 2, 3, 4), "mask": random_normal(1, 2, 5)}]
    )


def test_a_size_given_for_one_input_reaches_the_same_axis_of_the_others():
    assert get_io_shapes(apply_pass(FixShapes(sizes={"x": (2, 3, 4)}), create_model()))["mask"] == "[2,None]"


def create_expression_model():
    text = "g (float[N,H] x, float[N,P] past, float[N,S] z) => (float[N,T] y) { y = Concat <axis = 1> (past, x, z) }"
    proto = parse_model(text)
    for value, name in zip(
        (*proto.graph.input, *proto.graph.output), ("4*h", "past", "2*h", "past + 6*h"), strict=True
    ):
        value.type.tensor_type.shape.dim[1].dim_param = name
    return proto


@pytest.mark.parametrize("sizes", [{"h": 3, "N": 1}, {"4*h": 12, "N": 1}, {"x": (1, 12)}])
def test_an_expression_fixes_its_symbol_and_a_cache_may_be_empty(sizes):
    graph = apply_pass(FixShapes(sizes=sizes | {"past": 0}), create_expression_model()).model.graph
    assert [list(value.shape) for value in (*graph.inputs, *graph.outputs)] == [[1, 12], [1, 0], [1, 6], [1, 18]]


@pytest.mark.parametrize("sizes", [{"x": (1, 13)}, {"x": (1, 12), "z": (1, 8)}])
def test_a_size_that_no_symbol_value_gives_is_rejected(sizes):
    with pytest.raises(PassError, match="cannot have the size"):
        apply_pass(FixShapes(sizes=sizes), create_expression_model())


def test_cleanup_then_folds_the_shapes_and_a_second_run_changes_nothing():
    step = FixShapes(sizes={"x": (2, 3, 4)})
    fixed = ir.to_proto(apply_pass(step, create_model()).model)
    assert list_op_types(run_checked_cleanup(fixed).model) == ["Reshape", "Concat", "NonZero"]
    assert not apply_pass(step, fixed).changed


def test_shapes_left_over_from_the_export_are_corrected():
    proto = parse_model("g (float[batch,4] x) => (float[1,4] y) <float[1,4] h> { h = Relu(x) y = Exp(h) }")
    assert get_io_shapes(apply_pass(FixShapes(sizes={"batch": 8}), proto))["y"] == "[8,4]"


def test_an_output_of_an_unknown_operator_follows_by_name():
    proto = parse_model("g (float[batch,4] x) => (float[batch,4] y) { y = custom.Op(x) }", domains=["custom"])
    assert get_io_shapes(apply_pass(FixShapes(sizes={"batch": 8}), proto))["y"] == "[8,4]"


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"bacth": 1}, "Did you mean 'batch'?"),
        ({"msak": (1, 2)}, "Did you mean 'mask'?"),
        ({"x": 1}, "'x' is an input, of shape [batch, time, 4]"),
        ({"batch": (1,)}, "'batch' is an axis"),
        ({"x": (1, 2)}, "does not match the input 'x'"),
        ({"x": (1, 2, 5)}, "does not match the input 'x'"),
        ({"batch": 2, "x": (1, 2, 4)}, "which is [2, time, 4]"),
    ],
)
def test_a_request_that_does_not_fit_the_model_is_explained(sizes, message):
    with pytest.raises(PassError, match=re.escape(message)):
        apply_pass(FixShapes(sizes=sizes), create_model())


@pytest.mark.parametrize("sizes", [{}, {"batch": -1}, {"x": (1, -1)}])
def test_missing_or_impossible_sizes_are_refused_with_the_recipe(sizes):
    with pytest.raises(ValueError, match=r"cannot be negative|name an axis"):
        FixShapes(sizes=sizes)
