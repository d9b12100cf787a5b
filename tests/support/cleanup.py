"""A check that every cleanup test makes, and seeded random graphs."""

import numpy as np
import onnx
import onnx_ir as ir

from burnish.passes.cleanup import Cleanup
from support.models import NoEvalContext, apply_pass, parse_model, random_normal, run_on_cpu

SLICE_END = np.iinfo(np.int64).max


def make_int64_array(*values):
    return np.array(values, np.int64)


def generate_feeds(proto, sizes=(3, 5)):
    """One feed for each size of the dynamic axes."""
    defaults = {tensor.name for tensor in proto.graph.initializer}
    for seed, size in enumerate(sizes):
        feed = {}
        for index, info in enumerate(info for info in proto.graph.input if info.name not in defaults):
            shape = [dim.dim_value or size for dim in info.type.tensor_type.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
            feed[info.name] = np.asarray(
                random_normal(10 * seed + index, *shape) if dtype.kind != "b" else np.full(shape, seed % 2), dtype
            )
        yield feed


def assert_same_results(source, result, feeds):
    for feed in feeds:
        expected, actual = run_on_cpu(source, feed), run_on_cpu(result, feed)
        assert list(actual) == list(expected)
        for name, array in expected.items():
            assert (actual[name].shape, actual[name].dtype) == (array.shape, array.dtype), name
            scale = np.abs(array[np.isfinite(array)].astype(np.float64)).max(initial=1)
            np.testing.assert_allclose(actual[name], array, rtol=1e-5, atol=1e-5 * scale, err_msg=name)


def run_checked_cleanup(proto, feeds=None, *, skip=(), target=None):
    """Clean the model, and check its interface, its results, and that a second run finds nothing more."""
    outcome = apply_pass(Cleanup(skip=skip), proto, target)
    result = ir.to_proto(outcome.model)
    assert list(result.graph.input) == list(proto.graph.input)
    assert list(result.graph.output) == list(proto.graph.output)
    assert_same_results(proto, result, generate_feeds(proto) if feeds is None else feeds)
    assert Cleanup(skip=skip).run(outcome.model, NoEvalContext(target)).counts == {}
    return outcome


class RandomGraphBuilder:
    """Grows a graph on `float[A, B, 4] x`, from the operators and settings at which the rules are aimed.

    It follows each value's shape for A = 7 and B = 11, so that sizes which 7 or 11 divides are known to be dynamic.
    Other sizes may not run, and the caller tries which do.
    """

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = int(self.choose_item([13, 17, 18, 23]))
        self.lines, self.constants = [], {}
        self.shapes = {"x": (7, 11, 4)}
        self.step_unary("x", np.empty(self.shapes["x"]))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        for _ in range(self.rng.integers(4, 14)):
            names = list(self.shapes)
            name = names[-1] if self.rng.random() < 0.8 else self.choose_item(names)
            if 0 < len(self.shapes[name]) < 6 and 0 < np.prod(self.shapes[name]) < 20_000:
                self.choose_item(steps)(name, np.empty(self.shapes[name], bool))

    def build_model(self):
        names = list(dict.fromkeys([list(self.shapes)[-1], self.choose_item(list(self.shapes)[1:])]))
        outputs = [f"float[{','.join('?' * len(self.shapes[name]))}] {name}".replace("[]", "") for name in names]
        lines = "\n".join([*self.lines, f"size = Shape({names[0]})"])
        text = f"g (float[A,B,4] x) => ({', '.join(outputs)}, int64[?] size) {{ {lines} }}"
        return parse_model(text, opset=self.opset, ir_version=10, **self.constants)

    def choose_item(self, choices):
        return choices[self.rng.integers(len(choices))]

    def add_node(self, operator, *inputs, shape=None):
        """Add a node. Inputs that are not names become initializers. With a shape, later steps may read it."""
        names = []
        for item in inputs:
            names.append(item if isinstance(item, str) else f"c{len(self.constants)}")
            if not isinstance(item, str):
                self.constants[names[-1]] = item
        name = f"v{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(names)})")
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def choose_axis(self, template):
        return int(self.rng.integers(-template.ndim, template.ndim))

    def add_axis_size(self, name, axis):
        size = self.add_node("Gather", self.add_node("Shape", name), np.int64(axis))
        return self.add_node("Unsqueeze", size, make_int64_array(0))

    def step_transpose(self, name, template):
        permutation = self.rng.permutation(template.ndim).tolist()
        self.add_node(f"Transpose <perm = {permutation}>", name, shape=template.transpose(permutation).shape)

    def step_computed_reshape(self, name, template):
        permutation = (
            self.rng.permutation(template.ndim).tolist() if self.rng.random() < 0.5 else list(range(template.ndim))
        )
        parts, shape = (
            [self.add_axis_size(name, axis) for axis in permutation],
            [template.shape[axis] for axis in permutation],
        )
        if template.ndim > 1 and self.rng.random() < 0.5:
            parts[:2], shape[:2] = [self.add_node("Mul", *parts[:2])], [shape[0] * shape[1]]
        if self.rng.random() < 0.3:
            parts[self.rng.integers(len(parts))] = make_int64_array(-1)
        allowzero_attribute = " <allowzero = 1>" if self.opset > 13 and self.rng.random() < 0.3 else ""
        self.add_node(f"Reshape{allowzero_attribute}", name, self.add_node("Concat <axis = 0>", *parts), shape=shape)

    def step_constant_reshape(self, name, template):
        kept = int(self.rng.integers(template.ndim))
        tail = self.choose_item([[-1], [1, -1], [-1, 1]])
        self.add_node(
            "Reshape",
            name,
            make_int64_array(*[0] * kept, *tail),
            shape=template.reshape(*template.shape[:kept], *tail).shape,
        )

    def step_flatten(self, name, template):
        axis = self.choose_axis(template)
        self.add_node(
            f"Flatten <axis = {axis}>",
            name,
            shape=template.reshape(np.prod(template.shape[:axis], dtype=int), -1).shape,
        )

    def step_unsqueeze(self, name, template):
        axis = self.choose_axis(template[None])
        unsqueezed = self.add_node(
            "Unsqueeze", name, make_int64_array(axis), shape=np.expand_dims(template, axis).shape
        )
        if self.rng.random() < 0.4:
            self.add_node("Squeeze", unsqueezed, make_int64_array(axis), shape=template.shape)

    def step_slice(self, name, template):
        axis, start, end = (
            self.choose_axis(template),
            self.choose_item([0, 0, 1, -2, -1]),
            self.choose_item([SLICE_END, SLICE_END, 3, -1, -SLICE_END]),
        )
        start, step = (-1, -1) if end == -SLICE_END else (start, self.choose_item([1, 1, 2]))
        shape = template.take(range(template.shape[axis])[start:end:step], axis).shape
        self.add_node(
            "Slice",
            name,
            make_int64_array(start),
            make_int64_array(end),
            make_int64_array(axis),
            make_int64_array(step),
            shape=shape,
        )

    def step_pad(self, name, template):
        pads = self.rng.integers(0, 2, (2, template.ndim)) * self.rng.integers(0, 2)
        self.add_node(
            "Pad", name, pads.reshape(-1), np.float32(self.choose_item([0, 0, 1])), shape=pads.sum(0) + template.shape
        )

    def step_gather(self, name, template):
        axis = self.choose_axis(template)
        self.add_node(
            f"Gather <axis = {axis}>", name, np.int64(self.choose_item([0, -1])), shape=template.take(0, axis).shape
        )

    def step_concat(self, name, template):
        axis = self.choose_axis(template)
        self.add_node(f"Concat <axis = {axis}>", name, name, shape=np.concatenate([template, template], axis).shape)

    def step_casts(self, name, template):
        for dtype in self.rng.choice([1, 6, 7, 9, 11], 2):
            name = self.add_node(f"Cast <to = {dtype}>", name)
        self.add_node("Cast <to = 1>", name, shape=template.shape)

    def step_arithmetic(self, name, template):
        operator = self.choose_item(["Add", "Sub", "Mul", "Div"])
        value = self.choose_item([1, 2, 1e-8, 1.000005] if operator == "Div" else [0, 1, 2, 1e-8, -1])
        constant = np.full([1] * int(self.rng.integers(template.ndim + 2)), value, np.float32)
        self.add_node(operator, name, constant, shape=np.broadcast_shapes(template.shape, constant.shape))

    def step_unary(self, name, template):
        self.add_node(self.choose_item(["Identity", "Neg", "Relu", "Dropout"]), name, shape=template.shape)

    def step_pair(self, name, template):
        other = self.choose_item([item for item, shape in self.shapes.items() if shape == template.shape])
        self.add_node(self.choose_item(["Add", "Max", "Sub"]), name, other, shape=template.shape)

    def step_expand(self, name, template):
        expanded = self.add_node(
            "Expand", self.choose_item([name, np.float32(2)]), self.add_node("Shape", name), shape=template.shape
        )
        self.add_node("Mul", expanded, name, shape=template.shape)

    def step_conv(self, name, template):
        if template.ndim not in (3, 4) or template.shape[1] % 7 == 0 or template.shape[1] % 11 == 0:
            return
        stride, kernel = self.choose_item([1, 2]), [2] * (template.ndim - 2)
        operator = f"Conv <strides = {[stride] * len(kernel)}, pads = {[1] * 2 * len(kernel)}>"
        shape = (template.shape[0], 3, *(size // stride + 1 for size in template.shape[2:]))
        self.add_node(operator, name, random_normal(len(self.lines), 3, template.shape[1], *kernel), shape=shape)
