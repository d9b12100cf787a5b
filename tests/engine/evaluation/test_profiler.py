import numpy as np
import onnx
import pytest

from burnish.engine.evaluation.profiler import measurement
from burnish.engine.evaluation.profiler.events import Kernel, KernelInvocation, ProfiledRun, read_runs
from burnish.engine.evaluation.profiler.measurement import summarize_runs
from burnish.engine.support.errors import ModelError
from support.models import parse_model, random_normal, to_ir
from support.profile import get_entries_by_name, parse_with_node_names, profile_proto
from support.targets import QNN, WEBGPU, needs_qnn, needs_webgpu

CPU = "CPUExecutionProvider"


def create_scalar(value):
    return np.float32(value)


def test_a_residual_block_is_attributed_to_its_convolutions(tmp_path):
    proto = parse_with_node_names(
        """g (float[1,16,8,8] x) => (float[1,16,4,4] y) {
            c1 = Conv <pads=[1,1,1,1]> (x, w1)
            b1 = BatchNormalization(c1, one, one, one, one)
            r1 = Relu(b1)
            c2 = Conv <pads=[1,1,1,1]> (r1, w2)
            sum = Add(c2, r1)
            r2 = Relu(sum)
            y = MaxPool <kernel_shape=[2,2], strides=[2,2]> (r2)
        }""",
        w1=random_normal(0, 16, 16, 3, 3),
        w2=random_normal(1, 16, 16, 3, 3),
        one=np.ones(16, np.float32),
    )
    _, profile = profile_proto(proto, {"x": random_normal(2, 1, 16, 8, 8)}, tmp_path, runs=4)

    nodes = get_entries_by_name(profile)
    assert {"C1", "C2", "Y"} <= nodes.keys() <= {"C1", "C2", "Y", "SUM", "R2"}
    assert nodes["C1"].fused == ("B1", "R1")
    assert {*nodes["C2"].fused, *nodes} >= {"SUM", "R2"}
    assert {row.name: row.count for row in profile.operators}["Conv"] == 2
    assert all(row.name.startswith("Reorder") for row in profile.unassigned)
    assert (profile.runs, nodes["C1"].provider, nodes["C1"].count) == (4, CPU, 1)
    assert sum(row.mean_ms for row in (*profile.nodes, *profile.unassigned)) == pytest.approx(profile.kernel_ms, 1e-3)
    assert profile.kernel_ms <= profile.run_ms


def test_a_matmul_keeps_its_time_when_it_runs_as_a_gemm(tmp_path):
    proto = parse_with_node_names(
        "g (float[4,8] x) => (float[4,8] y) { m = MatMul(x, w)  a = Add(m, b)  y = Relu(a) }",
        w=random_normal(0, 8, 8),
        b=random_normal(1, 8),
    )
    (row,) = profile_proto(proto, {"x": random_normal(2, 4, 8)}, tmp_path)[1].nodes
    assert (row.name, row.operator, row.kernels, row.fused) == ("M", "MatMul", ("FusedGemm",), ("A", "Y"))


def test_nameless_fusions_go_each_to_its_own_layer(tmp_path):
    layer = """
        m{n} = MatMul(x{n}, w)  bias{n} = Add(m{n}, b)
        d{n} = Div(bias{n}, root)  erf{n} = Erf(d{n})  p{n} = Add(erf{n}, one)  q{n} = Mul(bias{n}, p{n})
        g{n} = Mul(q{n}, half)
        mean{n} = ReduceMean <axes=[-1]> (g{n})  c{n} = Sub(g{n}, mean{n})  sq{n} = Pow(c{n}, two)
        var{n} = ReduceMean <axes=[-1]> (sq{n})  e{n} = Add(var{n}, eps)  sqrt{n} = Sqrt(e{n})
        n{n} = Div(c{n}, sqrt{n})  s{n} = Mul(n{n}, b)  x{next} = Add(s{n}, b)"""
    body = "".join(layer.format(n=n, next=n + 1) for n in range(3))
    constants = {"root": 2**0.5, "one": 1, "half": 0.5, "two": 2, "eps": 1e-5}
    proto = parse_with_node_names(
        f"g (float[B,S,8] x0) => (float[B,S,8] x3) {{ {body} }}",
        w=random_normal(0, 8, 8),
        b=random_normal(1, 8),
        **{name: create_scalar(value) for name, value in constants.items()},
    )
    _, profile = profile_proto(proto, {"x0": random_normal(2, 1, 4, 8)}, tmp_path)

    assert [span.name for span in profile.timeline] == [f"{kind}{n}" for n in range(3) for kind in ("M", "ERF", "SQRT")]
    assert get_entries_by_name(profile)["ERF1"].fused == ("BIAS1", "D1", "P1", "Q1", "G1")
    assert get_entries_by_name(profile)["SQRT1"].fused == ("MEAN1", "C1", "SQ1", "VAR1", "E1", "N1", "S1", "X2")
    assert {row.name: row.count for row in profile.operators} == {"MatMul": 3, "Gelu": 3, "LayerNormalization": 3}
    assert profile.mapped_share == 1


def test_quantized_kernels_are_attributed_to_the_float_node(tmp_path):
    proto = parse_with_node_names(
        """g (float[1,8,8,8] x) => (float[1,8,8,8] y) {
            q0 = QuantizeLinear(x, s, z)  d0 = DequantizeLinear(q0, s, z)  w0 = DequantizeLinear(w, s, wz)
            c0 = Conv(d0, w0)
            q1 = QuantizeLinear(c0, s, z)  d1 = DequantizeLinear(q1, s, z)  w1 = DequantizeLinear(w, s, wz)
            c1 = Conv(d1, w1)
            q2 = QuantizeLinear(c1, s, z)  d2 = DequantizeLinear(q2, s, z)
            sum = Add(d1, d2)
            q3 = QuantizeLinear(sum, s, z)  y = DequantizeLinear(q3, s, z)
        }""",
        s=create_scalar(0.1),
        z=np.uint8(128),
        wz=np.int8(0),
        w=np.ones((8, 8, 1, 1), np.int8),
    )
    nodes = get_entries_by_name(profile_proto(proto, {"x": random_normal(0, 1, 8, 8, 8)}, tmp_path)[1])
    assert [nodes[name].kernels for name in ("C0", "C1", "SUM")] == [("QLinearConv",)] * 2 + [("QLinearAdd",)]


def test_dynamic_quantization_is_attributed_to_the_integer_product(tmp_path):
    proto = parse_with_node_names(
        """g (float[2,8] x) => (float[2,8] y) {
            q, s, z = DynamicQuantizeLinear(x)
            product = MatMulInteger(q, w, z, wz)
            real = Cast <to=1> (product)  scale = Mul(s, ws)  y = Mul(real, scale)
        }""",
        w=np.ones((8, 8), np.int8),
        wz=np.int8(0),
        ws=create_scalar(0.1),
    )
    (row,) = profile_proto(proto, {"x": random_normal(0, 2, 8)}, tmp_path)[1].nodes
    assert (row.name, row.kernels, set(row.fused)) == (
        "PRODUCT",
        ("DynamicQuantizeMatMul",),
        {"Q", "REAL", "SCALE", "Y"},
    )


def test_casts_that_the_cpu_adds_belong_to_no_node(tmp_path):
    proto = parse_with_node_names("g (float16[4] x) => (float16[4] y) { y = Sin(x) }")
    _, profile = profile_proto(proto, {"x": np.ones(4, np.float16)}, tmp_path)
    assert list(get_entries_by_name(profile)) == ["Y"]
    assert [(row.name, row.count) for row in profile.unassigned] == [("Cast", 2)]


def test_fp16_operators_that_the_cpu_runs_in_pieces_are_attributed_to_their_nodes(tmp_path):
    proto = parse_with_node_names(
        "g (float16[2,4] x) => (float16[2,4] y) { a = Softmax(x)  b = Sin(a)  y = LogSoftmax(b) }"
    )
    _, profile = profile_proto(proto, {"x": np.ones((2, 4), np.float16)}, tmp_path)
    assert list(dict.fromkeys(span.name for span in profile.timeline if span.name != "Cast")) == ["A", "B", "Y"]


def test_fp16_convolutions_that_the_cpu_widens_are_attributed_to_their_nodes(tmp_path):
    text = "g (float16[1,16,8,8] x) => (float16[1,16,4,4] y) { a = Conv(x, w)  b = Relu(a)  y = Conv(b, w) }"
    proto = parse_with_node_names(text, w=random_normal(0, 16, 16, 3, 3).astype(np.float16))
    _, profile = profile_proto(proto, {"x": np.ones((1, 16, 8, 8), np.float16)}, tmp_path)
    assert {"A", "Y"} <= {row.name for row in profile.nodes}
    assert "Conv" not in {row.operator for row in profile.unassigned}


def test_a_loop_is_not_charged_for_its_body(tmp_path):
    proto = parse_with_node_names(
        """g (float[64,64] x, int64 n) => (float[64,64] y) {
            y = Loop (n, , x) <body = step (int64 i, bool go, float[64,64] h) => (bool again, float[64,64] next) {
                again = Identity(go)
                first = Equal(i, zero)
                next = If (first) <
                    then_branch = a () => (float[64,64] sine) { sine = Sin(h) },
                    else_branch = b () => (float[64,64] cosine) { cosine = Cos(h) }>
            }>
        }""",
        zero=np.int64(0),
    )
    _, profile = profile_proto(proto, {"x": random_normal(0, 64, 64), "n": np.array(5)}, tmp_path)

    counts = {row.name: row.count for row in profile.nodes}
    assert [counts[name] for name in ("Y", "NEXT", "SINE", "COSINE")] == [1, 5, 1, 4]
    assert profile.kernel_ms <= profile.run_ms
    loop, *inside = profile.timeline
    assert all(loop.start_ms <= span.start_ms <= loop.start_ms + loop.duration_ms for span in inside)


def test_inlined_functions_are_attributed_to_their_calls(tmp_path):
    proto = parse_with_node_names(
        """g (float[4] x) => (float[4] y) { a = local.Wave(x)  b = local.Wave(a)  h = HardSwish(b)  y = HardSwish(h) }
        <domain: "local", opset_import: ["" : 17]>
        Wave (v) => (w) { u = Sin(v)  w = Cos(u) }""",
        domains=["local"],
    )
    _, profile = profile_proto(proto, {"x": random_normal(0, 4)}, tmp_path)
    assert [span.name for span in profile.timeline][:4] == ["A", "A", "B", "B"]
    assert {row.name: row.operator for row in profile.nodes} == {
        **dict.fromkeys("AB", "Wave"),
        **dict.fromkeys("HY", "HardSwish"),
    }


def test_names_that_look_like_the_runtimes_own_stay_apart(tmp_path):
    proto = parse_model("g (float[4] x) => (float[4] y) { a = Sin(x)  b = Cos(a)  c = Sin(b)  y = Cos(c) }")
    names = ["n_kernel_time", "n", "a_nchwc", "fused n/é <b>"]
    for node, name in zip(proto.graph.node, names, strict=True):
        node.name = name
    assert [span.name for span in profile_proto(proto, {"x": random_normal(0, 4)}, tmp_path)[1].timeline] == names


def test_a_slow_model_gets_the_fewest_runs_unless_more_are_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(measurement, "TIME_LIMIT_SECONDS", 0)
    proto = parse_model("g (float[4] x) => (float[4] y) { [model_run] y = Sin(x) }")
    counts = [profile_proto(proto, {"x": random_normal(0, 4)}, tmp_path, runs=runs)[1].runs for runs in (None, 1, 7)]
    assert counts == [measurement.MIN_RUNS, 1, 7]


def create_run(*kernels, durations=None):
    """A run that is written out here, for providers that this machine lacks."""
    durations = durations or [10] * len(kernels)
    calls = [KernelInvocation(kernel, 1000 * n, durations[n], 0) for n, kernel in enumerate(kernels)]
    return ProfiledRun(1000 * len(kernels), calls)


def test_count_mean_and_spread():
    model = to_ir(parse_with_node_names("g (float[4] x) => (float[4] y) { a = Sin(x)  y = Sin(a) }"))
    kernels = Kernel("A", "Sin", CPU, "0"), Kernel("Y", "Sin", CPU, "1")
    profile = summarize_runs(
        model, [create_run(*kernels, durations=[100, 500]), create_run(*kernels, durations=[300, 300])]
    )

    assert [(row.name, row.mean_ms, row.spread_ms, row.min_ms) for row in profile.nodes] == [
        ("Y", 0.4, 0.1, 0.3),
        ("A", 0.2, 0.1, 0.1),
    ]
    assert [(row.count, row.mean_ms, row.spread_ms) for row in profile.operators] == [(2, 0.6, 0)]
    assert profile.get_node_seconds() == {"Y": pytest.approx(4e-4), "A": pytest.approx(2e-4)}


def test_partitions_list_their_nodes_and_are_not_split():
    model = to_ir(
        parse_with_node_names(
            "g (float[4] x) => (float[4] y) { a = Sin(x)  b = Cos(a)  c = Erf(b)  d = Sin(c)  y = Cos(d) }"
        )
    )
    provider = "TensorrtExecutionProvider"
    first, second = (Kernel(f"{provider}_TRTKernel_g_{n}_{n}", f"TRTKernel_g_{n}", provider, "9") for n in (0, 1))
    copy = Kernel("Memcpy_token_0", "MemcpyToHost", provider, "7")
    profile = summarize_runs(model, [create_run(first, copy, Kernel("C", "Erf", CPU, "2"), second)])

    assert [row.fused for row in profile.partitions] == [("A", "B"), ("D", "Y")]
    assert list(get_entries_by_name(profile)) == ["C"]
    assert [row.name for row in profile.unassigned] == ["MemcpyToHost"]
    assert profile.mapped_share == pytest.approx(0.75)


def test_a_nameless_fusion_between_partitions_keeps_them_apart():
    model = to_ir(
        parse_with_node_names("g (float[4] x) => (float[4] y) { a = Erf(x)  b = Erf(a)  c = Mul(b, b)  y = Erf(c) }")
    )
    first, second = (Kernel(f"CoreML_7_{n}_{n}", f"CoreML_7_{n}", "CoreMLExecutionProvider", "9") for n in (0, 1))
    profile = summarize_runs(model, [create_run(first, Kernel("Gelu", "Gelu", CPU, "8"), second)], cpu_nodes=["B", "C"])
    assert [(row.name, row.fused) for row in profile.nodes] == [("B", ("C",))]
    assert [row.fused for row in profile.partitions] == [("A",), ("Y",)]


def test_attention_and_skip_norm_kernels_follow_each_other_through_the_layers():
    layer = (
        "q{n} = MatMul(x{n}, x{n})  s{n} = Softmax(q{n})  a{n} = Add(s{n}, x{n})  x{next} = LayerNormalization(a{n}, w)"
    )
    body = " ".join(layer.format(n=n, next=n + 1) for n in range(2))
    model = to_ir(parse_with_node_names(f"g (float[4,4] x0) => (float[4,4] x2) {{ {body} }}", w=random_normal(0, 4)))
    operators = ["Attention", "SkipLayerNormalization"] * 2
    profile = summarize_runs(
        model, [create_run(*(Kernel(f"{op}_token_{n}", op, CPU, "9") for n, op in enumerate(operators)))]
    )
    assert [span.name for span in profile.timeline] == ["S0", "X1", "S1", "X2"]
    assert {row.name: row.count for row in profile.operators} == {"Attention": 2, "LayerNormalization": 2}


def test_a_deep_chain_of_nameless_kernels():
    count = 3000
    nodes = [onnx.helper.make_node("Erf", [f"v{n}"], [f"v{n + 1}"], name=f"e{n}") for n in range(count)]
    proto = parse_model(f"g (float[4] v0) => (float[4] v{count}) {{}}")
    proto.graph.node.extend(nodes)
    run = create_run(*(Kernel(f"Gelu_token_{n}", "Gelu", CPU, str(n)) for n in range(count)))
    assert [span.name for span in summarize_runs(to_ir(proto), [run]).timeline] == [node.name for node in nodes]


def test_a_profile_with_unescaped_names_is_explained(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text('[\n{"cat" : "Node","name" :"a"b_kernel_time"}\n]\n')
    with pytest.raises(ModelError, match="upgrade onnxruntime"):
        read_runs(path)


@needs_webgpu
def test_each_node_names_its_provider_on_a_device(tmp_path):
    proto = parse_with_node_names("g (float[4] x) => (float[4] y) { a = Sin(x)  y = Hardmax(a) }")
    _, profile = profile_proto(proto, {"x": random_normal(0, 4)}, tmp_path, WEBGPU)
    assert (get_entries_by_name(profile)["A"].provider, get_entries_by_name(profile)["Y"].provider) == (
        WEBGPU.provider,
        CPU,
    )
    assert [WEBGPU.provider in note for note in profile.notes] == [True]


@needs_qnn
def test_a_real_compilers_partitions_list_their_nodes(tmp_path):
    proto = parse_with_node_names(
        "g (float[1,8,8,8] x) => (float[1,8,8,8] y) { a = Conv(x, w)  b = Relu(a)  c = Hardmax(b)  y = Conv(c, w) }",
        w=random_normal(0, 8, 8, 1, 1),
    )
    _, profile = profile_proto(proto, {"x": random_normal(1, 1, 8, 8, 8)}, tmp_path, QNN)
    assert {row.fused for row in profile.partitions} == {("A", "B"), ("Y",)}
    assert [(row.name, row.provider) for row in profile.nodes] == [("C", CPU)]
