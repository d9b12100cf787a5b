"""The work of a pass, counted in function calls, is linear in the nodes, inputs and outputs."""

import cProfile

import pytest

from burnish.passes import Cleanup, Fuse
from support.models import NoEvalContext, parse_model, random_normal, to_ir


def join_items(template, count, separator=", "):
    return separator.join(template.replace("#", str(index)) for index in range(count))


def build_constant_concat(count):
    text = f"g (float[4] x) => (float[?,4] y) {{ w = Concat <axis = 0> ({join_items('r#', count)}) y = Add(x, w) }}"
    return parse_model(text, **{f"r{index}": random_normal(index, 1, 4) for index in range(count)})


def build_identity_sum(count):
    body = f"{join_items('h# = Identity(x)', count, ' ')} y = Sum({join_items('h#', count)})"
    return parse_model(f"g (float[4] x) => (float[4] y) {{ {body} }}")


def build_released_split(count):
    body = f"{join_items('p#', count)} = Split(x) {join_items('y# = Shape(p#)', count, ' ')}"
    return parse_model(f"g (float[{count}] x) => ({join_items('int64[1] y#', count)}) {{ {body} }}")


def build_projection_pairs(count):
    """Each pair is packed, which replaces two values at once. All first layers read `x`, so they are declined."""
    block = "h# = MatMul(x, u#) a# = MatMul(h#, v#) b# = MatMul(h#, w#) y# = Mul(a#, b#)"
    text = f"g (float[1,2] x) => ({join_items('float[1,2] y#', count)}) {{ {join_items(block, count, ' ')} }}"
    return parse_model(text, **{f"{name}{index}": random_normal(0, 2, 2) for name in "uvw" for index in range(count)})


def count_calls(step, proto):
    with cProfile.Profile() as profile:
        assert step.run(to_ir(proto), NoEvalContext()).changed
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    ("step", "build_model", "count"),
    [
        (Cleanup(), build_constant_concat, 300),
        (Cleanup(), build_identity_sum, 300),
        (Cleanup(), build_released_split, 300),
        (Fuse(), build_projection_pairs, 40),
    ],
)
def test_call_count_is_linear(step, build_model, count):
    count_calls(step, build_model(10))  # Imports and schema caches.
    assert count_calls(step, build_model(4 * count)) < 4.4 * count_calls(step, build_model(count))
