import os
import random
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from burnish import BurnishError, ModelError
from burnish.engine.models.reader import MAX_GRAPH_NESTING, get_model_files, read_model
from burnish.engine.models.temporary_model_store import TemporaryModelStore
from burnish.engine.models.writer import write_model
from burnish.passes.graph import serialization
from support.engine import create_dense_model, save_model
from support.errors import raises_code
from support.models import parse_model, random_normal, run_on_cpu

FEED = {"x": random_normal(0, 2, 32)}


def save_external_model(path="m/model.onnx", location="weights.bin"):
    Path(path).parent.mkdir(exist_ok=True)
    onnx.save(create_dense_model(), path, save_as_external_data=True, location=location, size_threshold=0)
    return Path(path).absolute()


def set_data_location(path, location):
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = location
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("source_external", [False, True])
@pytest.mark.parametrize("inline_limit", [10**9, 100])
def test_a_model_is_the_same_after_reading_and_writing(source_external, inline_limit):
    source = save_external_model() if source_external else save_model(create_dense_model())
    model = read_model(source)
    assert len(get_model_files(model)) == 1 + source_external
    files = write_model(model, Path("copy.onnx"), inline_limit=inline_limit)
    assert [file.name for file in files] == ["copy.onnx", "copy.onnx.data"][: 1 + (inline_limit == 100)]
    onnx.checker.check_model("copy.onnx", full_check=True)
    np.testing.assert_array_equal(
        run_on_cpu(onnx.load("copy.onnx"), FEED)["y"], run_on_cpu(create_dense_model(), FEED)["y"]
    )


def test_every_way_of_storing_a_tensor_survives():
    values = random_normal(1, 600)
    proto = parse_model("""g (bool c) => (float[600] y) {
        y = If(c) <then_branch = a () => (float[600] p) { p = Add(inner, listed) },
                   else_branch = b () => (float[600] q) { q = Identity(held) }>
    }""")
    proto.graph.node[0].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(values, "inner"))
    proto.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["held"], value=onnx.numpy_helper.from_array(values))
    )
    make = onnx.helper.make_tensor
    proto.graph.initializer.extend([
        make("listed", onnx.TensorProto.FLOAT, [600], values),
        make("nibbles", onnx.TensorProto.INT4, [4001], bytes(range(200)) * 10 + b"\1", raw=True),
        make("brain", onnx.TensorProto.BFLOAT16, [1000], bytes(range(100)) * 20, raw=True),
        make("code", onnx.TensorProto.STRING, [600], [b"word"] * 600),
    ])  # fmt: skip
    write_model(read_model(save_model(proto)), Path("copy.onnx"))
    copy = onnx.load("copy.onnx")
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in copy.graph.initializer}
    assert stored.pop("held") == values.tolist()
    assert stored == {tensor.name: onnx.numpy_helper.to_array(tensor).tolist() for tensor in proto.graph.initializer}
    inner = copy.graph.node[0].attribute[0].g.initializer[0]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(inner), values)


def test_weights_are_never_held_whole():
    path = save_model(
        parse_model("g (float[1,4096] x) => (float[1,2048] y) { y = MatMul(x, w) }", w=np.ones((4096, 2048), "f"))
    )
    tracemalloc.start()
    write_model(read_model(path), Path("copy.onnx"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def test_the_temporary_store_writes_each_weight_once():
    model, stage = read_model(save_model(create_dense_model())), TemporaryModelStore(Path("stage"))
    other = model.clone()
    other.graph.name = "other"
    assert stage.write_model(model) == stage.write_model(model.clone()) != stage.write_model(other)
    assert len(list(Path("stage").glob("*.data"))) == 1


def test_unsorted_unnamed_and_duplicate_nodes_are_normalized():
    proto = create_dense_model()
    nodes = list(reversed(proto.graph.node))
    nodes[0].name = nodes[1].name = "twin"
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)
    model = read_model(save_model(proto))
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert len({node.name for node in model.graph} - {None, ""}) == 4


@pytest.mark.parametrize(
    ("damage", "code"),
    [
        (lambda content: b"", "empty_model"),
        (lambda content: content[: len(content) // 2], "truncated_model"),
        (lambda content: content[:-4], "truncated_model"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "lfs_pointer"),
        (lambda content: b"<!DOCTYPE html><html>Not found</html>", "truncated_model"),
    ],
)
def test_a_damaged_file_gets_its_cause(damage, code):
    path = save_model(create_dense_model())
    path.write_bytes(damage(path.read_bytes()))
    with raises_code(code, ModelError):
        read_model(path)


def test_missing_and_truncated_external_data_is_named():
    path = save_external_model()
    os.truncate("m/weights.bin", 100)
    with pytest.raises(ModelError, match=r"weights\.bin is truncated"):
        read_model(path)
    Path("m/weights.bin").unlink()
    with raises_code("external_data_missing", ModelError, r"weights\.bin"):
        read_model(path)


@pytest.mark.parametrize("location", ["../outside.bin", "{directory}/outside.bin", "link.bin"])
def test_external_data_outside_the_directory_is_refused(location, tmp_path):
    path = save_external_model()
    Path("m/weights.bin").rename("outside.bin")
    Path("m/link.bin").symlink_to(tmp_path / "outside.bin")
    with raises_code("external_data_outside", ModelError):
        read_model(set_data_location(path, location.format(directory=tmp_path)))


def test_a_model_and_its_data_may_be_links_into_one_store(tmp_path):
    save_external_model("blobs/model.onnx")
    Path("snapshot").mkdir()
    for name in ("model.onnx", "weights.bin"):
        Path("snapshot", name).symlink_to(tmp_path / "blobs" / name)
    np.testing.assert_array_equal(
        run_on_cpu(read_model(Path("snapshot/model.onnx")), FEED)["y"], run_on_cpu(create_dense_model(), FEED)["y"]
    )


def test_nesting_past_the_limit_is_refused():
    body = "y = Identity(c)"
    for level in range(MAX_GRAPH_NESTING + 1):
        body = f"y = If(c) <then_branch = t{level} () => (bool y) {{ {body} }}>"
    with pytest.raises(ModelError, match="more than 24 deep"):
        read_model(save_model(parse_model(f"g (bool c) => (bool y) {{ {body} }}")))


@pytest.mark.filterwarnings("ignore")
def test_any_corruption_gives_a_model_or_a_clear_error():
    content, generator, outcomes = create_dense_model().SerializeToString(), random.Random(0), set()
    structure = [*range(200), *range(4200, 4300), *range(len(content) - 120, len(content))]
    for _ in range(600):
        damaged = bytearray(content)
        for _ in range(generator.randint(1, 4)):
            damaged[generator.choice(structure)] = generator.randrange(256)
        Path("fuzz.onnx").write_bytes(damaged)
        try:
            serialization.serialize_without_weights(read_model(Path("fuzz.onnx")))
            outcomes.add("read")
        except BurnishError:
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(
    ("data_directory", "is_allowed"), [("hub/blobs/cd", True), ("hub/models--org--net/blobs", True), ("private", False)]
)
def test_a_hub_model_may_link_only_into_the_blob_stores(tmp_path, data_directory, is_allowed):
    snapshot = tmp_path / "hub/models--org--net/snapshots/revision/onnx"
    snapshot.mkdir(parents=True)
    proto = parse_model("g (float[1,64] x) => (float[1,64] y) { y = MatMul(x, w) }", w=random_normal(0, 64, 64))
    onnx.save(proto, snapshot / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    for name, directory in (("model.onnx", "hub/blobs/ab"), ("model.onnx_data", data_directory)):
        (tmp_path / directory).mkdir(parents=True)
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / directory / "hash"))
    if is_allowed:
        weight = read_model(snapshot / "model.onnx").graph.initializers["w"].const_value
        assert (weight.numpy() == random_normal(0, 64, 64)).all()
    else:
        with raises_code("external_data_outside", ModelError):
            read_model(snapshot / "model.onnx")
