import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from burnish.engine.data.sources import open_data
from burnish.engine.data.spec import DataSpec
from burnish.engine.output.saved_outputs import SavedTestCase, write_test_case
from burnish.engine.support.errors import OutputError
from burnish.engine.support.progress import Progress
from support.errors import raises_code
from support.models import parse_model, random_normal, run_on_cpu, to_ir

EDGE_CASES = {
    "strided": ("float[3,2]", random_normal(0, 4, 3).T[:, ::2]),
    "scalar": ("int64", np.array(-(2**62) - 1)),
    "empty": ("float[0,3]", np.zeros((0, 3), np.float32)),
    "file": ("bool[2]", np.array([True, False])),
    "text": ("string[2,2]", np.array([["naïve", ""], ["語", " a\n"]], object)),
    "half": ("float16[4]", np.array([6e-8, -0.0, np.inf, np.nan], np.float16)),
    "brain": ("bfloat16[3]", np.array([3e38, -1e-40, 1.0078125], ml_dtypes.bfloat16)),
}


def load_tensor(path):
    return numpy_helper.to_array(onnx.load_tensor(path))


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert actual.tolist() == expected.tolist()
    else:
        assert actual.tobytes() == expected.tobytes()


def read_tolerances(directory):
    settings = dict(line.split(":") for line in (directory / "test_case/config.txt").read_text().splitlines())
    return float(settings["per_sample_tolerance"]), float(settings["relative_per_sample_tolerance"])


@pytest.fixture
def edge_cases(tmp_path):
    """Saves a model that passes each edge_cases tensor through."""
    inputs = ", ".join(f"{kind} {name}" for name, (kind, _) in EDGE_CASES.items())
    outputs = ", ".join(f"{kind} {name}_out" for name, (kind, _) in EDGE_CASES.items())
    body = " ".join(f"{name}_out = Identity({name})" for name in EDGE_CASES)
    model = to_ir(parse_model(f"g ({inputs}) => ({outputs}) {{ {body} }}"))
    feed = {name: array for name, (_, array) in reversed(EDGE_CASES.items())}
    results = {f"{name}_out": array for name, array in feed.items()}
    write_test_case(tmp_path, model, [SavedTestCase(feed, results, results)])
    return model


def test_edge_case_tensors_load_exactly_with_onnxs_readers(edge_cases, tmp_path):
    onnx.checker.check_model(tmp_path / "test_case/model.onnx", full_check=True)
    for position, (name, (_, array)) in enumerate(EDGE_CASES.items()):
        for prefix in ("input", "output", "actual_output"):
            path = tmp_path / f"test_case/test_data_set_0/{prefix}_{position}.pb"
            assert_same(load_tensor(path), array)
            assert onnx.load_tensor(path).name == (name if prefix == "input" else f"{name}_out")


def test_the_directory_reads_back_as_data(edge_cases, tmp_path):
    batch = open_data(DataSpec(path=tmp_path / "test_case"), edge_cases, tmp_path, Progress())[0]
    for name, (_, array) in EDGE_CASES.items():
        assert_same(batch.feed[name], array)
        assert_same(batch.expected_outputs[f"{name}_out"], array)


@pytest.mark.parametrize(("kind", "suffix"), [("inputs", ""), ("expected", "_out"), ("actual", "_out")])
def test_archives_load_without_pickle(edge_cases, kind, suffix, tmp_path):
    with np.load(tmp_path / f"saved_outputs/{kind}/000000.npz", allow_pickle=False) as archive:
        for name, (_, array) in EDGE_CASES.items():
            stored = archive[name + suffix]
            assert stored.dtype == {"text": "U5", "brain": "float32"}.get(name, array.dtype)
            assert_same(stored.astype(array.dtype), array)


def test_an_fp16_candidate_passes_the_runners_check_and_a_wrong_one_does_not(tmp_path):
    text = "g ({t}[N,64] x) => ({t}[N,64] y) {{ y = MatMul(x, w) }}"
    weight = random_normal(0, 64, 64)
    baseline = parse_model(text.format(t="float"), w=weight)
    candidate = parse_model(text.format(t="float16"), w=weight.astype(np.float16))

    def cases():
        for seed in range(1, 12):
            x = random_normal(seed, seed, 64)
            yield SavedTestCase(
                {"x": x}, run_on_cpu(baseline, {"x": x}), run_on_cpu(candidate, {"x": x.astype(np.float16)})
            )
            assert (tmp_path / f"test_case/test_data_set_{seed - 1}/output_0.pb").exists(), "cases are streamed"

    write_test_case(tmp_path, to_ir(candidate), cases())

    absolute, relative = read_tolerances(tmp_path)
    data_sets = [path for path in (tmp_path / "test_case").iterdir() if path.is_dir()]
    assert {path.name for path in data_sets} == {f"test_data_set_{n}" for n in range(11)}
    for data_set in data_sets:
        (actual,) = run_on_cpu(
            onnx.load(tmp_path / "test_case/model.onnx"), {"x": load_tensor(data_set / "input_0.pb")}
        ).values()
        assert_same(load_tensor(data_set / "actual_output_0.pb"), actual)
        expected = load_tensor(data_set / "output_0.pb")
        assert expected.dtype == np.float16
        assert np.allclose(actual, expected, relative, absolute)
        assert not np.allclose(actual * 1.02, expected, relative, absolute)


@pytest.mark.parametrize(
    ("actual", "absolute"),
    [([1, 2], 1e-5), ([1.25, 2], 0.5), ([1, 2.0501], 0.11), ([np.inf, 2.5], 1), ([np.nan, 2], 1e-5), ([9], 1e-5)],
)
def test_the_tolerance_is_twice_the_largest_finite_difference(actual, absolute, tmp_path):
    model = to_ir(parse_model("g (float[N] x) => (float[M] y, int64[1] n) { y = Relu(x)  n = Shape(x) }"))
    case = SavedTestCase({"x": [1, 2]}, {"y": [1, 2], "n": [2]}, {"y": actual, "n": [50]})
    write_test_case(tmp_path, model, [case])
    assert read_tolerances(tmp_path) == (absolute, 1e-3)


def test_inputs_with_a_default_are_saved_last_and_only_when_fed(tmp_path):
    proto = parse_model("g (float[2] w, float[2] x) => (float[2] y) { y = Add(x, w) }", w=random_normal(0, 2))
    feeds = [{"x": random_normal(1, 2)}, {"w": random_normal(2, 2), "x": random_normal(1, 2)}]
    write_test_case(
        tmp_path,
        to_ir(proto),
        [SavedTestCase(feed, run_on_cpu(proto, feed), run_on_cpu(proto, feed)) for feed in feeds],
    )
    names = [onnx.load_tensor(path).name for path in sorted(tmp_path.glob("test_case/*/input_*.pb"))]
    assert names == ["x", "x", "w"]


def test_a_sequence_is_saved_as_one(tmp_path):
    proto = parse_model("g (float[2,3] x) => (seq(float[1,3]) rows) { rows = SplitToSequence(x) }")
    feed = {"x": random_normal(0, 2, 3)}
    write_test_case(tmp_path, to_ir(proto), [SavedTestCase(feed, run_on_cpu(proto, feed), run_on_cpu(proto, feed))])
    sequence = onnx.SequenceProto.FromString((tmp_path / "test_case/test_data_set_0/output_0.pb").read_bytes())
    assert_same(np.concatenate(numpy_helper.to_list(sequence)), feed["x"])
    with np.load(tmp_path / "saved_outputs/actual/000000.npz") as archive:
        assert_same(archive["rows.1"], feed["x"][1:])


def test_an_empty_optional_is_saved_as_one(tmp_path):
    model = to_ir(parse_model("g (optional(float[2]) x) => (optional(float[2]) y) { y = Identity(x) }"))
    write_test_case(tmp_path, model, [SavedTestCase({}, {"y": None}, {"y": random_normal(0, 2)})])
    expected, actual = (
        onnx.OptionalProto.FromString((tmp_path / f"test_case/test_data_set_0/{name}_0.pb").read_bytes())
        for name in ("output", "actual_output")
    )
    assert not expected.HasField("tensor_value")
    assert_same(numpy_helper.to_optional(actual), random_normal(0, 2))


def test_an_output_of_maps_is_rejected_by_name(tmp_path):
    model = to_ir(parse_model("g (float[2] x) => (float[2] scores) { scores = Relu(x) }"))
    model.graph.outputs[0].type = None
    results = {"scores": [{0: 0.5, 1: 0.5}]}
    with raises_code("unsupported_type", OutputError, "'scores'"):
        write_test_case(tmp_path, model, [SavedTestCase({"x": random_normal(0, 2)}, results, results)])
