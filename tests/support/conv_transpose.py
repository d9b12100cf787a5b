"""ConvTranspose models over the whole attribute space, and the targets' real rules."""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from burnish.engine.targets.registry import TARGETS
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.graph import inference, traversal
from support.models import random_normal, run_on_cpu

DECOMPOSITIONS = ("explicit", "subpixel", "zero_insertion")


def create_target(name):
    return TargetCapabilities(name=name, find_unsupported_reasons=TARGETS[name].find_unsupported_reasons)


def get_unsupported_reasons(model, name):
    """The reasons for which the target refuses any node of the model."""
    inference.annotate_model(model)
    return [
        refusal.reason
        for node in traversal.iter_nodes(model.graph)
        for refusal in TARGETS[name].find_unsupported_reasons(node)
    ]


def create_layer_model(shape, weight_shape, *, bias=True, opset=17, computed=(), **attributes):
    """One ConvTranspose named "up", from x to y. The operands named in `computed` are inputs, not constants."""
    operands = {"w": random_normal(1, *weight_shape)}
    if bias:
        operands["b"] = random_normal(2, weight_shape[1] * attributes.get("group", 1))
    shapes = {"x": shape} | {name: operands[name].shape for name in computed if name in operands}
    graph = helper.make_graph(
        [helper.make_node("ConvTranspose", ["x", *operands], ["y"], "up", **attributes)],
        "layer",
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims) for name, dims in shapes.items()],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * len(weight_shape))],
        [numpy_helper.from_array(array, name) for name, array in operands.items() if name not in shapes],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def create_feed(proto, shape=None):
    """Seeded inputs. `shape` is that of x, where it is dynamic."""
    shapes = {info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in proto.graph.input}
    if shape is not None:
        shapes["x"] = shape
    return {name: random_normal(seed, *dims) for seed, (name, dims) in enumerate(shapes.items(), 3)}


def assert_same_outputs(model, proto, feed, tolerance=1e-5):
    expected, actual = run_on_cpu(proto, feed), run_on_cpu(model, feed)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=tolerance, atol=tolerance, strict=True)


@dataclass(frozen=True)
class ConvTransposeCase:
    proto: onnx.ModelProto
    feeds: list
    is_dynamic: bool

    def compute_expected_outputs(self):
        """Each feed that ONNX Runtime can run, with its result."""
        results = []
        for feed in self.feeds:
            try:
                results.append((feed, run_on_cpu(self.proto, feed)["y"]))
            except Exception as error:
                if "ONNXRuntimeError" not in str(error):
                    raise
        return results


def create_random_case(seed, *, opsets=(7, 9, 10, 11, 12, 13, 17, 22), computed=True):
    """Mostly nodes that ONNX Runtime can run, with some of each kind that it cannot."""
    rng = random.Random(seed)
    spatial_rank = rng.choice([1, 1, 2, 2, 2, 3])

    def sample_per_axis(low, high):
        return [rng.randint(low, high) for _ in range(spatial_rank)]

    kernel, sizes = sample_per_axis(1, 5 if spatial_rank < 3 else 3), sample_per_axis(1, 5)
    strides = rng.choice([sample_per_axis(1, 4), sample_per_axis(1, 4), [rng.randint(1, 3)] * spatial_rank])
    dilations = rng.choice([[1] * spatial_rank, sample_per_axis(1, 3)])
    output_padding = rng.choice(
        [[0] * spatial_rank, [rng.randrange(stride + (rng.random() < 0.1)) for stride in strides]]
    )
    groups, inputs, outputs = rng.choice([1, 1, 2, 3]), rng.randint(1, 2), rng.randint(1, 3)
    full_lengths = [s * (n - 1) + (k - 1) * d + 1 for s, n, k, d in zip(strides, sizes, kernel, dilations, strict=True)]

    attributes = {"auto_pad": rng.choice(["NOTSET"] * 4 + ["VALID", "SAME_UPPER", "SAME_LOWER"])}
    if rng.random() < (0.8 if attributes["auto_pad"] == "NOTSET" else 0.05):
        attributes["pads"] = [rng.randint(0, min(5, (length + 1) // 2)) for length in full_lengths * 2]
    if rng.random() < 0.3:
        excess = [stride - (rng.random() < 0.8) for stride in strides]
        attributes["output_shape"] = [max(1, n + rng.randint(-4, e)) for n, e in zip(full_lengths, excess, strict=True)]
    defaults = {"strides": (strides, 1), "dilations": (dilations, 1), "output_padding": (output_padding, 0)}
    attributes |= {name: v for name, (v, default) in defaults.items() if set(v) != {default} or rng.random() < 0.5}
    if rng.random() < 0.5:
        attributes["kernel_shape"] = kernel

    dynamic = rng.random() < 0.5
    shapes = [[2, groups * inputs, *sizes]]
    declared = shapes[0]
    if dynamic:
        dynamic_flags = [rng.random() < 0.8 for _ in sizes]
        declared = ["batch", groups * inputs, *(f"size{i}" if dynamic_flags[i] else n for i, n in enumerate(sizes))]
        shapes.append(
            [1, groups * inputs, *(n + rng.randint(1, 3) * f for n, f in zip(sizes, dynamic_flags, strict=True))]
        )
    proto = create_layer_model(
        declared,
        [groups * inputs, outputs, *kernel],
        bias=rng.random() < 0.7,
        opset=rng.choice(opsets),
        computed=rng.choice([(), (), (), (), ("w",), ("b",), ("w", "b")]) if computed else (),
        group=groups,
        **attributes,
    )
    return ConvTransposeCase(proto, [create_feed(proto, shape) for shape in shapes], dynamic)
