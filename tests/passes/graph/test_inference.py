import numpy as np
import onnx
import onnx_ir as ir

from burnish.passes.graph import inference, lazy_tensors, traversal
from support.fp16 import as_int64, create_matmul_model
from support.fp16_graphs import GRAPHS
from support.models import parse_model, to_ir


def annotated(proto):
    model = to_ir(proto)
    inference.annotate_model(model)
    return {value.name: value for node in traversal.iter_nodes(model.graph) for value in node.outputs}


def test_types_and_shapes_go_on_after_a_contrib_operator():
    body = "bent = com.microsoft.Gelu(h)\nflat = Reshape(bent, line)\nwhole = Cast <to = 7> (flat)\ny = Relu(bent)"
    values = annotated(create_matmul_model(body, domains=["com.microsoft"], line=as_int64([-1])))
    assert (values["flat"].dtype, values["flat"].shape) == (ir.DataType.FLOAT, [96])
    assert (values["whole"].dtype, values["whole"].shape) == (ir.DataType.INT64, [96])


def test_types_pass_into_and_out_of_subgraphs_after_a_contrib_operator():
    body = """bent = com.microsoft.FusedMatMul(h, w)
        last = Loop(trips, go, bent) <body = step (i, c, s) => (c2, s2) {
            c2 = Identity(c)
            inner = com.microsoft.Gelu(s)
            s2 = Relu(inner)
        }>
        y = Neg(last)"""
    values = annotated(create_matmul_model(body, domains=["com.microsoft"], trips=as_int64(2), go=np.array(True)))
    assert {values[name].dtype for name in ("inner", "s2", "last")} == {ir.DataType.FLOAT}


def test_an_unknown_operator_has_only_the_types_that_the_file_declares():
    proto = create_matmul_model("a, b = vendor.Magic(h)\nc = Relu(a)\nd = Relu(b)\ny = Add(c, d)", domains=["vendor"])
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("b", onnx.TensorProto.FLOAT, [6, 16]))
    values = annotated(proto)
    assert values["a"].type is None
    assert values["c"].type is None
    assert values["d"].shape == [6, 16]


def test_stale_annotations_are_replaced():
    proto = parse_model("g (float[N,4] x) => (float[N,4] y) { h = Relu(x) \n y = Neg(h) }")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT16, [1, 4]))
    values = annotated(proto)
    assert (values["h"].dtype, values["h"].shape) == (ir.DataType.FLOAT, ["N", 4])


def test_no_size_gets_an_invented_name_and_the_interface_is_kept():
    values = annotated(parse_model("g (float[N] x) => (int64[unk__0,M] y) { where = NonZero(x) \n y = Neg(where) }"))
    assert values["where"].shape == [1, None]
    assert values["y"].shape == ["unk__0", "M"]


def test_a_default_that_callers_can_override_gives_no_shape():
    text = "g (float[6] x, int64[2] size) => (float[A,B] y) { h = Reshape(x, size) \n y = Neg(h) }"
    shape = annotated(parse_model(text, size=as_int64([2, 3])))["h"].shape
    assert shape is None or not shape.is_static()


def test_no_large_weight_is_read():
    def refuse():
        raise AssertionError("A weight was read.")

    model = to_ir(parse_model("g (int64[3] i) => (int64[3] y) { a = Gather(t, i) \n y = Neg(a) }", t=np.arange(500)))
    model.graph.initializers["t"].const_value = lazy_tensors.create_lazy_tensor(refuse, ir.DataType.INT64, [500])
    inference.annotate_model(model)
    assert model.graph.node(0).outputs[0].shape == [3]


def test_every_value_of_the_hard_graphs_gets_a_type():
    for name, build in GRAPHS.items():
        assert all(value.type is not None for value in annotated(build()[0]).values()), name
