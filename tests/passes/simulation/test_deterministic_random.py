import numpy as np
import pytest

from burnish.passes.simulation import deterministic_random
from support.models import parse_model, to_ir
from support.simulation import OptimizedSession


def draw(body, x=None, batch=0, kind="float", out=None, **parts):
    model = to_ir(parse_model(f"g ({kind}[N,M] x) => ({out or kind}[] y) {{ {body} }}", **parts))
    assert deterministic_random.has_random_ops(model)
    pinned = deterministic_random.replace_random_ops(model)
    assert not deterministic_random.has_random_ops(pinned)
    x = np.full((100, 200), 0.25, np.float32) if x is None else x
    return OptimizedSession(pinned).run({"x": x, **deterministic_random.create_batch_feed(batch)})["y"]


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("y = RandomNormalLike<mean=1.0, scale=2.0>(x)", 1, 2),
        ("y = RandomUniform<shape=[100,200], low=1.0, high=3.0>()", 2, 0.577),
        ("y = Bernoulli(x)", 0.25, 0.433),
        ("y, kept = Dropout(x, , yes)", 0.25, 0.25),
    ],
)
def test_distributions(body, mean, deviation):
    y = draw(body, yes=True)
    assert y.shape == (100, 200)
    assert (y.mean(), y.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_classes_are_drawn_by_their_probabilities():
    y = draw("y = Multinomial<sample_size=5000>(x)", np.log(np.float32([[0.1, 0.2, 0.7]])), out="int32")
    np.testing.assert_allclose(np.bincount(y[0]) / 5000, [0.1, 0.2, 0.7], atol=0.03)


def test_noise_depends_on_the_name_and_batch_alone():
    body = "[a] y = RandomNormalLike(x)"
    first = draw(body)
    np.testing.assert_array_equal(draw("n = Neg(x) [a] y = RandomNormalLike(n)", opset=7), first)
    np.testing.assert_array_equal(draw(body, np.zeros((100, 200), np.float16), kind="float16"), np.float16(first))
    for other in (draw(body, batch=1), draw("[b] y = RandomNormalLike(x)")):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.03


def test_each_turn_of_a_loop_draws_anew():
    body = """y = Loop(two, yes) <body = b (int64 i, bool c) => (bool d, float[] n) {
        d = Identity(c) n = RandomUniformLike(x) }>"""
    y = draw(body, two=np.int64(2), yes=True)
    assert abs(np.corrcoef(y[0].ravel(), y[1].ravel())[0, 1]) < 0.03


def test_dropout_for_inference_is_not_random():
    assert not deterministic_random.has_random_ops(
        to_ir(parse_model("g (float[2] x) => (float[2] y) { y = Dropout(x, , no) }", no=False))
    )
