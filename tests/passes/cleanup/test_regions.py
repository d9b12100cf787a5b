import numpy as np
import pytest

from support.cleanup import make_int64_array, run_checked_cleanup
from support.models import list_op_types, parse_model, random_normal

TO_NCHW, TO_NHWC = "Transpose <perm = [0, 3, 1, 2]>", "Transpose <perm = [0, 2, 3, 1]>"


def create_nhwc_network(seed, has_outside_uses):
    """Convolutions between Transposes, with elementwise operators on any earlier values in between."""
    generator = np.random.default_rng(seed)
    constants = {"w": random_normal(seed, 4, 4, 1, 1, scale=0.5), "bias": random_normal(1, 4), "low": np.float32(-0.5)}
    constants |= {"rows": random_normal(2, 5, 1, 1), "wide": random_normal(3, 4, 8, 1, 1)}
    templates = ["Relu({a})", "Add({a}, {b})", "Mul(bias, {a})", "Clip({a}, low)", "PRelu({a}, bias)", "Sub({a}, rows)"]
    templates += ["Softmax({a})", "Max({a}, x)", "Transpose <perm = [0, 2, 1, 3]> ({a})"] * has_outside_uses
    lines, names = [f"c = {TO_NCHW} (x) d = Conv(c, w) v0 = {TO_NHWC} (d)"], ["v0"]
    for index in range(1, 12):
        a, b, choice = names[-1], generator.choice(names), generator.random()
        if choice < 0.25:
            lines.append(f"c{index} = {TO_NCHW} ({a}) d{index} = Conv(c{index}, w) v{index} = {TO_NHWC} (d{index})")
        elif choice < 0.35:
            lines.append(f"b{index} = Concat <axis = -1> ({a}, {b}) c{index} = {TO_NCHW} (b{index})")
            lines.append(f"d{index} = Conv(c{index}, wide) v{index} = {TO_NHWC} (d{index})")
        else:
            lines.append(f"v{index} = {generator.choice(templates).format(a=a, b=b)}")
        names.append(f"v{index}")
    outputs = "float[N,4,5,5] y" + f", float[N,5,5,4] {generator.choice(names)}" * has_outside_uses
    text = f"g (float[N,5,5,4] x) => ({outputs}) {{ {' '.join(lines)} y = {TO_NCHW} ({names[-1]}) }}"
    return parse_model(text, **constants)


@pytest.mark.parametrize("seed", range(20))
def test_an_nhwc_network_keeps_only_the_transpose_of_its_input(seed):
    assert list_op_types(run_checked_cleanup(create_nhwc_network(seed, False)).model).count("Transpose") == 1


@pytest.mark.parametrize("seed", range(30))
def test_regions_with_other_consumers_gain_no_transposes(seed):
    proto = create_nhwc_network(seed, True)
    counts = [
        list_op_types(run_checked_cleanup(proto, skip=skip).model).count("Transpose")
        for skip in ((), ("transposed_activation",))
    ]
    assert counts[0] <= counts[1]


def create_masked_model(weight_rows):
    """A position table and an all-zero mask, both computed from a constant image mask of 64 kB."""
    text = """g (float[32,64] x) => (float[32,64] y, float[1,N] z) {
        ones = ConstantOfShape <value = float[1] {1}> (image_shape)
        strided = Slice(ones, starts, image_shape, axes, steps)
        positions = CumSum(strided, one)
        table = Sin(positions)
        h = Add(x, table)
        other_ones = ConstantOfShape <value = float[1] {1}> (mask_shape)
        mask = Log(other_ones)
        masked = Add(h, mask)
        y = Softmax(masked)
        row = ReduceMean <axes = [0]> (y)
        z = Gemm <transB = 1> (row, w)
    }"""
    lists = {"image_shape": (128, 128), "mask_shape": (32, 64), "starts": (0, 0), "axes": (0, 1), "steps": (4, 2)}
    constants = {name: make_int64_array(*values) for name, values in lists.items()}
    return parse_model(text, one=np.int64(1), w=random_normal(0, weight_rows, 64), **constants)


def test_a_constant_region_is_folded_only_within_one_percent_of_the_weights():
    large, small = (list_op_types(run_checked_cleanup(create_masked_model(rows)).model) for rows in (4000, 10))
    assert large == ["Add", "Softmax", "ReduceMean", "Gemm"]
    assert small == ["ConstantOfShape", "Slice", "CumSum", "Sin", *large]
