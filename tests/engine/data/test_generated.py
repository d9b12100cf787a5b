import numpy as np
import pytest

from burnish.engine.data.spec import GenerateSpec, ImageSpec
from burnish.engine.support.errors import DataError
from support.data import create_model_with_inputs, open_test_data
from support.models import parse_model, random_normal, run_on_cpu


def create_int64(value):
    return np.array(value, np.int64)


def generate_runnable_feeds(model, tmp_path, **options):
    """The generated feeds, each of which must give finite outputs."""
    feeds = [batch.feed for batch in open_test_data(model, tmp_path, **options)]
    for feed in feeds:
        assert all(np.isfinite(output).all() for output in run_on_cpu(model, feed).values())
    return feeds


def test_inputs_follow_from_the_seed_alone_and_are_called_generated(tmp_path):
    first, again, other = (open_test_data("float[batch,time,3] x", tmp_path, seed=seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first[5].feed["x"], again[5].feed["x"])
    assert not np.array_equal(first[5].feed["x"], other[5].feed["x"])
    assert first.generated
    assert first.description == "8 generated samples: x float32[1, 8..48, 3]"


def test_ids_cover_their_table_and_no_more_whatever_they_are_called(tmp_path):
    text = """g (int32[B,T] a) => (float[n,2] y) {
        wide = Cast <to = 7> (a)
        flat = Reshape(wide, minus_one)
        shifted = Add(flat, two)
        y = local.Embed(shifted)
    }
    <domain: "local", opset_import: ["" : 17]>
    Embed (ids) => (rows) {
        table = Constant <value = float[7,2] {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}> ()
        rows = Gather(table, ids)
    }"""
    feeds = generate_runnable_feeds(
        parse_model(text, domains=["local"], minus_one=create_int64([-1]), two=create_int64(2)), tmp_path
    )
    assert set(np.concatenate([feed["a"].ravel() for feed in feeds])) == set(range(5))


def test_a_sequence_is_no_longer_than_the_table_of_positions(tmp_path):
    text = """g (float[B,T,2] x) => (float[B,T,2] y) {
        size = Shape <start = 1, end = 2> (x)
        places = Slice(table, zero, size, zero)
        y = Add(x, places)
    }"""
    feeds = generate_runnable_feeds(parse_model(text, table=random_normal(0, 12, 2), zero=create_int64([0])), tmp_path)
    assert {feed["x"].shape[1] for feed in feeds} == {8, 12}


def test_positions_that_are_counted_from_an_offset_stay_in_their_table(tmp_path):
    text = """g (int64[B,T] ids) => (float[B,T,2] y) {
        absent = Less(ids, zero)
        present = Not(absent)
        real = Cast <to = 7> (present)
        counted = CumSum(real, one)
        kept = Mul(counted, real)
        places = Add(kept, one)
        y = Gather(table, places)
    }"""
    feeds = generate_runnable_feeds(
        parse_model(text, table=random_normal(0, 14, 2), zero=create_int64(0), one=create_int64(1)), tmp_path
    )
    assert max(feed["ids"].shape[1] for feed in feeds) == 12


def test_an_end_token_that_the_graph_looks_for_is_in_every_row(tmp_path):
    text = """g (int64[B,T] ids) => (float[B,T,2] y, bool[B,T] ends) {
        y = Gather(table, ids)
        ends = Equal(ids, end)
    }"""
    feeds = generate_runnable_feeds(
        parse_model(text, table=random_normal(0, 999, 2), end=create_int64(2)), tmp_path, batch_size=2
    )
    assert {last for feed in feeds for last in feed["ids"][:, -1]} == {2}


@pytest.mark.parametrize(("flip", "visible"), [("Sub(one, m)", 1), ("Identity(m)", 0)])
def test_a_mask_is_known_by_its_use_and_hides_the_end_of_a_row(tmp_path, flip, visible):
    text = f"""g (float[B,T] x, float[B,T] m) => (float[B,T] y) {{
        hidden = {flip}
        bias = Mul(hidden, lowest)
        scores = Add(x, bias)
        y = Softmax(scores)
    }}"""
    model = parse_model(text, one=np.float32(1), lowest=np.finfo(np.float32).min)
    row = generate_runnable_feeds(model, tmp_path)[0]["m"][0]
    assert (row[0], row[-1], np.abs(np.diff(row)).sum()) == (visible, 1 - visible, 1)


def test_lengths_fit_their_sequence_and_settings_are_positive(tmp_path):
    text = """g (float[batch,T] x, int64[batch] n, float[3] knobs) => (float[batch,T] y, float[3] z) {
        size = Shape(x)
        count = Gather(size, one)
        steps = Range(zero, count, one)
        column = Unsqueeze(n, axis)
        real = Less(steps, column)
        y = Where(real, x, nothing)
        z = Neg(knobs)
    }"""
    model = parse_model(text, zero=create_int64(0), one=create_int64(1), axis=create_int64([1]), nothing=np.float32(0))
    for feed in generate_runnable_feeds(model, tmp_path, batch_size=3):
        assert 0 < feed["n"].min() < feed["n"].max() == feed["x"].shape[1]
        assert (feed["knobs"] > 0).all()


@pytest.mark.parametrize("past", [0, 5])
def test_a_cache_agrees_with_the_mask_and_the_positions(tmp_path, past):
    text = """g (int64[batch,total] attention_mask, int64[batch,new] input_ids, int64[batch,new] position_ids,
                 float[batch,old,2] past_key, bool[1] use_cache_branch) => (float[batch,total,2] y) {
        keys = Gather(table, input_ids)
        present = Concat <axis = 1> (past_key, keys)
        gate = Cast <to = 1> (attention_mask)
        column = Unsqueeze(gate, last)
        y = Mul(present, column)
    }"""
    model = parse_model(text, table=random_normal(0, 9, 2), last=create_int64([2]))
    feed = generate_runnable_feeds(model, tmp_path, axes={"old": past} if past else {})[0]
    assert (feed["past_key"].shape[1], feed["position_ids"][0, 0]) == (past, past)
    assert feed["use_cache_branch"].item() == bool(past)


@pytest.mark.parametrize(
    ("signature", "body", "weights"),
    [
        ("float[N,F] x) => (float[N,2] y", "y = MatMul(x, w)", {"w": random_normal(0, 5, 2)}),
        ("float[N,C,H,W] x) => (float[N,2,a,b] y", "y = Conv(x, w)", {"w": random_normal(0, 2, 1, 3, 3)}),
        ("float[N,1,H,W] x) => (float[N,1,a,b] y", "y = Add(x, w)", {"w": random_normal(0, 28, 28)}),
        ("float[N,1,L] x) => (float[N,2,a] y", "y = Conv <strides = [320]> (x, w)", {"w": random_normal(0, 2, 1, 400)}),
        (
            "float[N,2,T] x) => (float[N,1,a] y",
            "c = Conv <strides = [2]> (x, w) y = Add(c, places)",
            {"w": random_normal(0, 1, 2, 2), "places": random_normal(1, 1500)},
        ),
        ("float[4,8] x) => (float[4,8] y", "y = Log(x)", {}),
        ("float[4,8] x, int64[1] k) => (float[4,k] y", "y, i = TopK(x, k)", {}),
        ("float[4,8] x, int64[3] to) => (float[a,b,c] y", "y = Reshape(x, to)", {}),
        ("float[1,2,4,4] x, float[4] s) => (float[a,b,c,d] y", 'y = Resize <mode = "linear"> (x, , s)', {}),
        ("int64[4] x, int64[4] d) => (int64[4] y", "y = Div(x, d)", {}),
        ("seq(float[n]) x) => (float[m] y", "y = ConcatFromSequence <axis = 0> (x)", {}),
        ("string[N] x) => (int64[1] y", "y = Shape(x)", {}),
        (
            "float[6,2,3] x, int32[2] n) => (float[6,1,2,2] y",
            "y = RNN <hidden_size = 2> (x, w, r, , n)",
            {"w": random_normal(0, 1, 2, 3), "r": random_normal(1, 1, 2, 2)},
        ),
    ],
)
def test_the_model_can_run_what_is_generated(tmp_path, signature, body, weights):
    assert len(generate_runnable_feeds(parse_model(f"g ({signature}) {{ {body} }}", **weights), tmp_path)) == 8


def test_both_branches_are_taken_and_defaults_are_left_alone(tmp_path):
    feeds = [
        batch.feed
        for batch in open_test_data(
            create_model_with_inputs("bool pick, float[2] gain", gain=random_normal(0, 2)), tmp_path
        )
    ]
    assert {feed["pick"].item() for feed in feeds} == {True, False}
    assert list(feeds[0]) == ["pick"]


def test_the_recipe_sets_shapes_ranges_values_and_counts(tmp_path):
    wishes = {
        "a": GenerateSpec(shape=(2, 50), range=(3, 4)),
        "b": GenerateSpec(value=1),
        "c": GenerateSpec(value=(0.5, 2)),
    }
    inputs = "int64[batch,T] a, float[batch,T,W] b, float[2] c"
    data = open_test_data(inputs, tmp_path, generate=wishes, samples=5, axes={"W": 7}, fixed={"W": 9})
    feed = data[0].feed
    assert (len(data), data.sample_count, set(feed["a"].flat), feed["c"].tolist()) == (3, 5, {3, 4}, [0.5, 2])
    np.testing.assert_array_equal(feed["b"], np.ones((2, 50, 7), np.float32), strict=True)


def test_image_settings_without_a_path_shape_the_generated_pixels(tmp_path):
    data = open_test_data("float[batch,3,h,w] x", tmp_path, image=ImageSpec(resize=20, crop=16, mean=0.5, std=0.25))
    x = data[0].feed["x"]
    assert (data.generated, x.shape, round(x.min()), round(x.max())) == (True, (1, 3, 16, 16), -2, 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"axes": {"bacth": 2}}, "no dynamic axis 'bacth'. Its dynamic axes are: batch"),
        ({"generate": {"idz": GenerateSpec()}}, "Did you mean 'ids'"),
        ({"generate": {"ids": GenerateSpec(shape=(1, 4))}}, r"shape \[1, 4\]"),
        ({"generate": {"ids": GenerateSpec(value=0.5)}}, "the model takes uint8"),
        ({"generate": {"ids": GenerateSpec(value=(1, 2))}}, "2 values do not fill"),
        ({"generate": {"ids": GenerateSpec(range=(0, 300))}}, "300\\] does not fit uint8"),
        ({"axes": {"batch": 10**10}}, "too large"),
    ],
)
def test_an_invalid_generate_option_is_refused(tmp_path, options, message):
    with pytest.raises(DataError, match=message):
        open_test_data("uint8[batch,3] ids", tmp_path, **options)
