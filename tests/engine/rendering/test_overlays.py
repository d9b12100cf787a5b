import json

import numpy as np
import onnx
import pytest

from burnish.engine.models.reader import read_model, read_raw_model
from burnish.engine.models.writer import write_model
from burnish.engine.rendering.profile.overlays import write_overlays
from burnish.engine.runtime.session import Placement
from burnish.passes.graph import traversal
from support.models import parse_model, random_normal, to_ir
from support.profile import parse_with_node_names, profile_proto


def write_and_read_overlays(model, directory, **measurements):
    paths = write_overlays(model, directory, **measurements)
    return {path.name.split(".")[0]: json.loads(path.read_bytes(), parse_constant=pytest.fail) for path in paths}


def get_values(overlay, graph="g"):
    return {key: result["value"] for key, result in overlay[graph]["results"].items()}


def create_edge_case_model(names, graph_name, reverse):
    """Every node has a type of its own, so a key on the wrong node shows. `names` repeat to fill the model."""
    proto = parse_model(
        """g (float[400] x, bool flag, int64 n) => (float[400] y) {
            big = Constant <value = float[1] {0}> ()
            a = Add(x, big)  b = Sin(a)
            c = If (flag) <
                then_branch = t () => (float[400] inner) {
                    p = Cos(b)
                    inner = Loop (n, , p) <body = l (int64 i, bool go, float[400] h) => (bool again, float[400] q) {
                        again = Identity(go)  q = Tanh(h)
                    }>
                },
                else_branch = e () => (float[400] inner) { p = Exp(b)  inner = Neg(p) }>
            y = Scan <num_scan_inputs = 1, body = s (float item) => (float out) { r = Abs(item)  out = Sqrt(r) }> (c)
        }"""
    )
    proto.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(random_normal(0, 400)))
    proto.graph.name = graph_name
    if not graph_name:
        proto.graph.ClearField("name")
    pending, count = [proto.graph], 0
    while pending:
        for node in pending.pop().node:
            node.name, count = names[count % len(names)], count + 1
            pending += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    if reverse:
        proto.graph.node.reverse()
    return proto


@pytest.fixture(scope="module")
def adapter_labels():
    adapter = pytest.importorskip("model_explorer_onnx.main", reason="needs model-explorer-onnx").ONNXAdapter()
    return lambda path: {
        (graph.id, node.id): node.label for graph in adapter.convert(str(path), {})["graphs"] for node in graph.nodes
    }


@pytest.mark.parametrize("opened", ["the user's file", "the written model"])
@pytest.mark.parametrize(
    ("names", "graph_name", "reverse"),
    [
        ([""], "", False),
        (["d"], "g", False),
        (["d", "", "d", "d_1", "node_1", "/a/<b>"], "g", False),
        ([""], "g", True),
    ],
    ids=["unnamed", "duplicates", "mixed", "unsorted"],
)
def test_every_key_is_the_adapters_id_for_that_node(names, graph_name, reverse, opened, adapter_labels, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(create_edge_case_model(names, graph_name, reverse), path)
    model, raw_model = read_model(path), read_raw_model(path)
    if opened == "the written model":
        path, raw_model = tmp_path / "written.onnx", None
        write_model(model, path)
    nodes = list(traversal.iter_nodes(model.graph))
    errors = {node.name: number for number, node in enumerate(nodes)}
    written = write_and_read_overlays(
        model, tmp_path, errors=errors, placement=Placement("P", "d", 1), raw_model=raw_model
    )

    labels = adapter_labels(path)
    for overlay in written.values():
        assert {(graph, key) for graph in overlay for key in get_values(overlay, graph)} <= labels.keys()
    shown = {
        int(number): labels[graph, key]
        for graph in written["error"]
        for key, number in get_values(written["error"], graph).items()
    }
    assert shown == {number: node.op_type for number, node in enumerate(nodes)}


def test_a_profile_gives_latency_and_the_provider_of_fused_nodes(tmp_path):
    proto = parse_with_node_names(
        "g (float[4,8] x) => (float[4,8] y) { m = MatMul(x, w)  y = Add(m, b) }",
        w=random_normal(0, 8, 8),
        b=random_normal(1, 8),
    )
    model, profile = profile_proto(proto, {"x": random_normal(2, 4, 8)}, tmp_path)
    written = write_and_read_overlays(model, tmp_path, profile=profile)
    assert get_values(written["latency"]) == {"M": profile.nodes[0].mean_ms}
    assert get_values(written["provider"]) == dict.fromkeys("MY", "CPUExecutionProvider")
    assert "error" not in written


def test_precision_fallbacks_and_errors_that_are_not_finite(tmp_path):
    proto = parse_with_node_names(
        """g (float[4,4] x) => (int64[1,4] y) {
            half = Cast <to=10> (x)  sine = Sin(half)  back = Cast <to=1> (sine)
            q = QuantizeLinear(back, s)  d = DequantizeLinear(q, s)  dw = DequantizeLinear(w, s)
            m = MatMul(d, dw)  y = ArgMax(m)
        }""",
        s=np.float32(0.1),
        w=np.ones((4, 4), np.int8),
    )
    placement = Placement("CUDAExecutionProvider", "GPU", 7, cpu_nodes=("Y",))
    errors = {"SINE": np.float32(0.5), "M": float("inf"), "Y": float("nan"), "a node that is gone": 1}
    written = write_and_read_overlays(to_ir(proto), tmp_path, errors=errors, placement=placement)

    precision, provider = get_values(written["precision"]), get_values(written["provider"])
    assert [precision[name] for name in ("SINE", "BACK", "M", "Y")] == [
        "float16",
        "float32",
        "int8 (dequantized)",
        "float32",
    ]
    assert (provider["M"], provider["Y"]) == ("CUDAExecutionProvider", "CPUExecutionProvider")
    assert get_values(written["error"]) == {"SINE": 0.5, "M": "inf", "Y": "nan"}
