import numpy as np
import pytest

import burnish
from burnish.engine.support.errors import DataError
from support.engine import FAST_LATENCY_SECTION
from support.errors import raises_code
from support.models import parse_model, random_normal


def apply_cleanup(body, input_shape, data=None, **initializers):
    model = parse_model(f"g (float[{input_shape}] x) => (float[batch,?,?] y) {{ {body} }}", **initializers)
    return burnish.apply(model, ["cleanup"], data=data, latency=FAST_LATENCY_SECTION).report.data.description


def test_length_that_a_weight_requires_is_found():
    description = apply_cleanup("y = Add(x, positions)", "batch,length,4", positions=random_normal(0, 77, 4))
    assert "x float32[1, 77, 4]" in description


@pytest.mark.parametrize("window", [64, 50])
def test_length_that_must_be_a_multiple_is_found(window):
    description = apply_cleanup("y = Reshape(x, shape)", "batch,length", shape=np.array([0, -1, window]))
    assert f"x float32[1, {window}]" in description


def test_size_that_the_user_gave_is_not_replaced():
    with raises_code("source_cannot_run", DataError, r"\[1, 5, 4\]"):
        apply_cleanup("y = Add(x, p)", "batch,length,4", {"axes": {"length": 5}}, p=random_normal(0, 77, 4))
