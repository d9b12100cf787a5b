"""Nodes whose results no sample carried to an output stay in fp32, with their weights."""

import numpy as np
import onnx_ir as ir
import pytest

from burnish.passes.graph import traversal
from burnish.passes.precision.reasons import Fp32Reason
from support.fp16 import (
    as_float32,
    compute_simulated_error,
    create_weight,
    find_fp16_nodes,
    get_nodes_with_reason,
    run_fp16_pass,
)
from support.models import parse_model, random_normal, to_ir

LARGE_PATH = "[expand] e = MatMul(h, large)\n[shrink] {} = MatMul(e, small)"
SUBGRAPHS = {
    "branch": f"""y = If(flag) <
        then_branch = a () => (float[6,16] t) {{ {LARGE_PATH.format("t")} }},
        else_branch = b () => (float[6,16] f) {{ f = Relu(h) }}>""",
    "nested_branch": f"""y = If(always) <
        then_branch = a () => (float[6,16] t) {{ t = If(flag) <
            then_branch = c () => (float[6,16] u) {{ {LARGE_PATH.format("u")} }},
            else_branch = d () => (float[6,16] v) {{ v = Relu(h) }}> }},
        else_branch = b () => (float[6,16] f) {{ f = Identity(h) }}>""",
    "loop_body": f"""count = Cast<to=7>(flag)
        y = Loop(count, always, h) <body = a (int64 i, bool go, float[6,16] s) => (bool again, float[6,16] t) {{
            again = Identity(go)
            {LARGE_PATH.format("t")} }}>""",
    "operand_of_branch": f"""{LARGE_PATH.format("outer")}
        y = If(flag) <
        then_branch = a () => (float[6,16] t) {{ t = Identity(outer) }},
        else_branch = b () => (float[6,16] f) {{ f = Relu(h) }}>""",
}


def build_conditional(body):
    text = f"g (float[6,16] x, bool flag) => (float[6,16] y) {{ [first] h = MatMul(x, w)\n{body} }}"
    return parse_model(
        text, w=create_weight(1), large=create_weight(2) * 1e4, small=create_weight(3) / 100, always=np.array(True)
    )


def make_feeds(flags):
    return [{"x": random_normal(seed, 6, 16, scale=20), "flag": np.array(flag)} for seed, flag in enumerate(flags)]


def get_weight_types(model):
    return {value.name: tensor.dtype for value, tensor in traversal.iter_initializers(model)}


@pytest.mark.parametrize("name", SUBGRAPHS)
def test_an_unexecuted_subgraph_stays_in_fp32(name):
    proto = build_conditional(SUBGRAPHS[name])
    result, row = run_fp16_pass(proto, make_feeds([False] * 4))
    model = to_ir(result.model)
    assert {"expand", "shrink"} <= get_nodes_with_reason(row, Fp32Reason.UNEXECUTED)
    assert "first" in find_fp16_nodes(model)
    assert get_weight_types(model)["large"] == get_weight_types(model)["small"] == ir.DataType.FLOAT
    assert compute_simulated_error(model, proto, make_feeds([True])[0]) < 0.01


def test_a_branch_that_one_late_sample_executes_is_converted():
    proto = build_conditional(SUBGRAPHS["branch"].replace("large", "w").replace("small", "w"))
    result, _ = run_fp16_pass(proto, make_feeds([False] * 11 + [True]))
    assert {"expand", "shrink"} <= find_fp16_nodes(to_ir(result.model)).keys()


def test_consumers_of_an_unexecuted_branch_have_an_unknown_range():
    body = SUBGRAPHS["branch"].replace("y = If", "z = If").replace("small", "w") + "\n[last] y = MatMul(z, w)"
    proto = build_conditional(body)
    result, row = run_fp16_pass(proto, make_feeds([False] * 4))
    assert get_nodes_with_reason(row, Fp32Reason.UNMEASURED_RANGE) == {"last"}
    assert compute_simulated_error(to_ir(result.model), proto, make_feeds([True])[0]) < 0.01


@pytest.mark.parametrize(
    "head",
    [
        "chosen = Compress<axis=0>(x, selected)\n[head] boxes = MatMul(chosen, v)",
        "[head] all = MatMul(x, v)\nboxes = Compress<axis=0>(all, selected)",
    ],
    ids=["after_selection", "before_selection"],
)
def test_the_head_of_an_always_empty_tensor_stays_in_fp32(head):
    text = f"""g (float[6,16] x) => (float[n,16] y) {{
        [first] h = MatMul(x, w)
        best = ReduceMax<axes=[1], keepdims=0>(h)
        selected = Greater(best, threshold)
        {head}
        y = Concat<axis=0>(h, boxes)
    }}"""
    proto = parse_model(text, w=create_weight(1), v=create_weight(2), threshold=as_float32(100))
    result, row = run_fp16_pass(proto, [{"x": random_normal(seed, 6, 16)} for seed in range(4)])
    assert "head" in get_nodes_with_reason(row, Fp32Reason.EMPTY_TENSOR)
    assert find_fp16_nodes(to_ir(result.model)).keys() & {"first", "head"} == {"first"}


def test_a_weight_that_the_executed_branch_shares_is_stored_in_fp16():
    text = """g (float[6,16] x, bool flag) => (float[6,64] y) { y = If(flag) <
        then_branch = a () => (float[6,64] t) { [decode] t = MatMul(x, w) },
        else_branch = b () => (float[6,64] f) { [prefill] f = MatMul(x, w) }> }"""
    result, _ = run_fp16_pass(parse_model(text, w=create_weight(1, 16, 64)), make_feeds([False] * 4))
    model = to_ir(result.model)
    assert find_fp16_nodes(model).keys() == {"prefill"}
    assert get_weight_types(model)["w"] == ir.DataType.FLOAT16
