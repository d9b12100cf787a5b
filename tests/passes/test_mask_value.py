import numpy as np

from burnish.passes import MaskValue
from support.models import apply_pass, parse_model, run_on_cpu


def test_masks_change_and_other_uses_of_the_constant_do_not():
    text = """g (float[2] x, bool[2] keep) => (float[2] selected, float[2] filled, float[2] clipped) {
        selected = Where(keep, x, lowest)
        shape = Shape(x)
        filled = ConstantOfShape<value = float[1] {-3.4e38}>(shape)
        clipped = Max(x, lowest)
    }"""
    proto = parse_model(text, lowest=np.finfo(np.float32).min)
    outcome = apply_pass(MaskValue(value=-50), proto)
    outputs = run_on_cpu(outcome.model, {"x": np.float32([-100, 1]), "keep": np.array([True, False])})
    assert [array.tolist() for array in outputs.values()] == [[-100, -50], [-50, -50], [-100, 1]]
    assert not apply_pass(MaskValue(threshold=-np.inf), proto).changed
