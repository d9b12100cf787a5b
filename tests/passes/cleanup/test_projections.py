"""Scalars and constant terms that move into the weights of a projection."""

import numpy as np
import pytest

from support.cleanup import generate_feeds, make_int64_array, run_checked_cleanup
from support.models import compute_relative_l2_error, list_op_types, parse_model, random_normal, run_on_cpu, to_ir


def create_scaled_attention(seed):
    """Return attention scores with scalars at random points, and whether an unscaled value has another consumer."""
    generator, lines = np.random.default_rng(seed), []
    constants = {"heads": make_int64_array(0, 0, 2, -1), "b": random_normal(seed, 40)}

    def add_node(operator, *inputs, may_scale=True):
        lines.append(f"{(name := f'v{len(lines)}')} = {operator}({', '.join(inputs)})")
        if may_scale and generator.random() < 0.3:
            constants[f"s{name}"] = np.full([1] * generator.integers(2), generator.choice([0.35, -2, 8]), np.float32)
            return add_node(generator.choice(["Mul", "Div"]), name, f"s{name}", may_scale=False)
        return name

    operands = []
    for index, permutation in enumerate(([0, 2, 1, 3], [0, 2, 3, 1])):
        constants[f"w{index}"] = random_normal(seed + index, 40, 40)
        value = add_node("MatMul", "x", f"w{index}")
        if generator.random() < 0.7:
            value = add_node("Add", *generator.permutation([value, "b"]))
        operands.append(add_node(f"Transpose <perm = {permutation}>", add_node("Reshape", value, "heads")))
    scores = add_node("MatMul", *operands)
    is_shared = generator.random() < 0.4
    other = f"v{generator.integers(len(lines))}" if is_shared else "x"
    body = f"{' '.join(lines)} y = Neg({scores}) z = ReduceL1 <keepdims = 0> ({other})"
    return parse_model(f"g (float[N,T,40] x) => (float[N,2,T,T] y, float z) {{ {body} }}", **constants), is_shared


def run_with_all_outputs(model, feed):
    model.graph.outputs[:] = [node.outputs[0] for node in model.graph]
    return run_on_cpu(model, feed)


@pytest.mark.parametrize("seed", range(40))
def test_scalars_are_folded_and_a_name_keeps_its_meaning(seed):
    proto, is_shared = create_scaled_attention(seed)
    model = run_checked_cleanup(proto).model
    assert is_shared or {"Mul", "Div"}.isdisjoint(list_op_types(model))
    feed = next(generate_feeds(proto))
    expected, actual = (run_with_all_outputs(item, feed) for item in (to_ir(proto), model))
    for name in expected.keys() & actual.keys():
        assert compute_relative_l2_error(actual[name], expected[name]) < 1e-5, name


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = MatMul(x, w) b = Mul(a, half) c = MatMul(x, twin) y = Sub(b, c)", "MatMul MatMul Sub"),
        ("a = MatMul(x, w) b = Mul(a, half) y = MatMul(b, w)", "MatMul MatMul"),
        ("a = MatMul(x, w) b = Add(row, a) y = Add(b, table)", "MatMul Add"),
        ("a = MatMul(x, w) y = Mul(a, tiny)", "MatMul Mul"),
        ("a = MatMul(x, w) y = Div(half, a)", "MatMul Div"),
        ("a = MatMul(x, w) b = Add(a, x) y = Mul(b, half)", "MatMul Add Mul"),
        ("a = Add(x, row) y = Add(a, table)", "Add Add"),
        (
            "a = MatMul(x, up) b = MatMul(a, wide) c = Mul(b, half) d = MatMul(c, wide) y = MatMul(d, down)",
            "MatMul MatMul Mul MatMul MatMul",
        ),
    ],
)
def test_only_an_unshared_projection_is_changed(body, expected):
    shapes = {"w": (6, 6), "twin": (6, 6), "row": (6,), "table": (4, 6), "up": (6, 40), "wide": (40, 40)}
    constants = {name: random_normal(0, *shape) for name, shape in {**shapes, "down": (40, 6)}.items()}
    text = f"g (float[N,4,6] x) => (float[N,4,6] y) {{ {body} }}"
    proto = parse_model(text, half=np.float32(0.5), tiny=np.float32(1e-4), **constants)
    assert list_op_types(run_checked_cleanup(proto).model) == expected.split()
