"""Seeded spellings of the transformer layers other than attention, on inputs with dynamic axes B and S."""

import math

import numpy as np

from support.models import parse_model

WIDTH, HEAD_COUNT = 16, 3
SLICE_END = np.iinfo(np.int64).max
_TYPE_NAMES = {np.float32: "float", np.float16: "float16"}


class SpelledLayerBuilder:
    """Each `build_*` method returns a model, and sets `expected_ops` to the fused operators that it should get."""

    def __init__(self, seed, dtype=np.float32, opset=None):
        self.rng, self.dtype = np.random.default_rng(seed), dtype
        self.opset = opset or self.choose_item(13, 17, 18, 23)
        self.lines, self.constants, self.inputs, self.expected_ops = [], {}, {}, []

    def choose_item(self, *items):
        return items[self.rng.integers(len(items))]

    def flip_coin(self):
        return self.choose_item(True, False)

    def draw_weight(self, *shape):
        return self.rng.standard_normal(shape).astype(self.dtype)

    def add_input(self, *shape):
        self.inputs[name := f"x{len(self.inputs)}"] = shape
        return name

    def add_node(self, operator, *operands, output_count=1):
        """Add a node. An operand that is no name becomes a constant: a float in the model's type, a list in int64."""
        names = []
        for item in operands:
            names.append(item if isinstance(item, str) else f"c{len(self.constants)}")
            if not isinstance(item, str):
                self.constants[names[-1]] = np.asarray(item, self.dtype if isinstance(item, float) else None)
        if operator in ("Add", "Mul") and self.flip_coin():
            names.reverse()
        outputs = [f"v{len(self.lines)}_{index}" for index in range(output_count)]
        self.lines.append(f"{', '.join(outputs)} = {operator}({', '.join(names)})")
        return outputs[0] if output_count == 1 else outputs

    def create_model(self, *outputs, rank=3):
        type_name = _TYPE_NAMES[self.dtype]
        inputs = ", ".join(f"{type_name}[{','.join(map(str, shape))}] {name}" for name, shape in self.inputs.items())
        declared = ", ".join(f"{type_name}[{','.join('?' * rank)}] {name}" for name in outputs)
        text = f"g ({inputs}) => ({declared}) {{ {' '.join(self.lines)} }}"
        return parse_model(text, opset=self.opset, ir_version=10, **self.constants)

    def create_feed(self, batch, length):
        sizes = {"B": batch, "S": length}
        return {
            name: self.draw_weight(*(sizes.get(size, size) for size in shape)) for name, shape in self.inputs.items()
        }

    def add_mean(self, x, axis=-1):
        return (
            self.add_node("ReduceMean", x, [axis])
            if self.opset >= 18
            else self.add_node(f"ReduceMean<axes=[{axis}]>", x)
        )

    def add_norm(self, x, is_centered, axis=-1):
        """The statistics are in fp32. The weight is applied before the downcast, as in Gemma, or after it."""
        op, is_fp16 = self.add_node, self.dtype == np.float16
        upcast = op("Cast<to=1>", x) if is_fp16 or self.flip_coin() else x
        if is_centered:
            numerator = upcast = op("Sub", upcast, self.add_mean(upcast, axis))
        else:
            numerator = self.choose_item(upcast, op("Cast<to=1>", x) if is_fp16 else x)
        square = op("Pow", upcast, np.float32(2)) if self.flip_coin() else op("Mul", upcast, upcast)
        deviation = op("Sqrt", op("Add", self.add_mean(square, axis), np.float32(1e-3)))
        if self.flip_coin():
            result = op("Div", numerator, deviation)
        else:
            result = op(
                "Mul",
                numerator,
                op("Reciprocal", deviation) if self.flip_coin() else op("Div", np.float32(1), deviation),
            )
        result = op("Cast<to=10>", result) if is_fp16 else result
        weight = self.choose_item(None, self.draw_weight(WIDTH), self.draw_weight(1, 1, WIDTH), "offset")
        if weight is not None:
            result = op("Mul", result, op("Add", self.draw_weight(WIDTH), 1.0) if isinstance(weight, str) else weight)
        return op("Add", result, self.draw_weight(WIDTH)) if is_centered and self.flip_coin() else result

    def build_norm(self):
        is_centered = self.flip_coin()
        rms_norm = "RMSNormalization" if self.opset >= 23 else "SimplifiedLayerNormalization"
        self.expected_ops = ["LayerNormalization" if is_centered else rms_norm]
        return self.create_model(self.add_norm(self.add_input("B", "S", WIDTH), is_centered))

    def build_skip_norm(self):
        is_centered, (x, skip) = self.flip_coin(), (self.add_input("B", "S", WIDTH) for _ in range(2))
        total = self.add_node("Add", self.add_node("Add", x, self.draw_weight(WIDTH)) if self.flip_coin() else x, skip)
        early_use = self.add_node("Relu", total) if self.flip_coin() else None
        total = self.choose_item(total, total, None) or self.add_node("Reshape", total, [1, -1, WIDTH])
        if is_centered and self.opset >= 17 and self.flip_coin():
            result = self.add_node("LayerNormalization", total, *self.draw_weight(self.choose_item(1, 2), WIDTH))
        else:
            result = self.add_norm(total, is_centered)
        self.expected_ops = ["SkipLayerNormalization" if is_centered else "SkipSimplifiedLayerNormalization"]
        return self.create_model(*filter(None, (result, early_use, self.choose_item(None, total))))

    def build_gelu(self):
        op, x, has_bias = self.add_node, self.add_input("B", "S", WIDTH), self.flip_coin()
        form = self.choose_item("erf", "tanh", "sigmoid")
        if form == "sigmoid":
            self.expected_ops = ["QuickGelu"]
            return self.create_model(op("Mul", x, op("Sigmoid", op("Mul", x, 1.702) if self.flip_coin() else x)))
        x = op("Add", x, self.draw_weight(WIDTH)) if has_bias else x
        if form == "erf":
            self.expected_ops = ["BiasGelu" if has_bias else "Gelu"]
            sigmoidal = op("Erf", op("Div", x, math.sqrt(2)) if self.flip_coin() else op("Mul", x, math.sqrt(0.5)))
        else:
            self.expected_ops = ["FastGelu" if has_bias or self.opset < 20 else "Gelu"]
            cube = op("Pow", x, 3.0) if self.flip_coin() else op("Mul", op("Mul", x, x), x)
            sigmoidal = op("Tanh", op("Mul", op("Add", x, op("Mul", cube, 0.044715)), math.sqrt(2 / math.pi)))
        factors = [x, 0.5, op("Add", sigmoidal, 1.0)]
        last = factors.pop(self.rng.integers(3))
        return self.create_model(op("Mul", op("Mul", *factors), last))

    def build_projections(self):
        x, outputs = self.add_input("B", "S", WIDTH), []
        for _ in range(self.choose_item(2, 3)):
            width = self.choose_item(8, 24)
            product = self.add_node("MatMul", x, self.draw_weight(WIDTH, width))
            product = self.add_node("Add", product, self.draw_weight(width)) if self.flip_coin() else product
            outputs.append(self.add_node("Relu", product) if self.flip_coin() else product)
        self.expected_ops = ["MatMul", "Split"]
        return self.create_model(*outputs)

    def build_group_norm(self):
        op, x = self.add_node, self.add_input("B", 8, "S", 3)
        x = op("Conv<pads=[2,0,1,0]>", x, self.draw_weight(8, 8, 2, 1)) if self.flip_coin() else x
        if self.opset >= 21 and self.flip_coin():
            result = op("GroupNormalization<num_groups=2>", x, *self.draw_weight(2, 8))
        else:
            groups = op("InstanceNormalization", op("Reshape", x, [0, 2, -1]), *np.array([[1, 1], [0, 0]], self.dtype))
            result = op("Reshape", groups, op("Shape", x))
            if self.flip_coin():
                result = op("Mul", result, op("Unsqueeze", self.draw_weight(8), [1, 2]))
                result = op("Add", result, self.draw_weight(8, 1, 1))
        self.expected_ops = ["GroupNorm"]
        return self.create_model(op("Mul", result, op("Sigmoid", result)) if self.flip_coin() else result, rank=4)

    def add_slice(self, x, start, end=SLICE_END, step=1):
        return self.add_node("Slice", x, [start], [end], [self.choose_item(-1, 3)], [step])

    def add_pairs(self, first, second, width, is_interleaved):
        """Join two tensors of rank 4 as the halves or the neighbors of `width` channels."""
        if not is_interleaved:
            return self.add_node("Concat<axis=-1>", first, second)
        stacked = self.add_node("Concat<axis=4>", *(self.add_node("Unsqueeze", part, [4]) for part in (first, second)))
        return self.add_node("Reshape", stacked, [0, 0, 0, self.choose_item(-1, width)])

    def build_rotary(self, defect=None):
        """`defect` makes it no rotary embedding: `sign` rotates backwards only one half, `angle` unpairs the angles."""
        op, is_interleaved, width = self.add_node, self.flip_coin(), self.choose_item(WIDTH, WIDTH // 2)
        head_axis, half = self.choose_item(1, 2), width // 2
        angles = op("Unsqueeze", self.add_input(self.choose_item("B", 1), "S", half), [head_axis])
        is_duplicated = defect == "angle" or self.flip_coin()
        if is_duplicated:
            angles = self.add_pairs(angles, op("Abs", angles) if defect == "angle" else angles, width, is_interleaved)
        cos, sin = (op("Mul", op(name, angles), 1.25) for name in ("Cos", "Sin"))
        outputs = []
        for _ in range(2):
            x = self.add_input(*(("B", HEAD_COUNT, "S") if head_axis == 1 else ("B", "S", HEAD_COUNT)), WIDTH)
            rotated = x if width == WIDTH else self.add_slice(x, 0, width)
            if is_interleaved:
                real, imaginary = (self.add_slice(rotated, start, step=2) for start in (0, 1))
            elif self.flip_coin():
                real, imaginary = op("Split<axis=3>", rotated, [half, half], output_count=2)
            else:
                real, imaginary = self.add_slice(rotated, 0, half), self.add_slice(rotated, half)
            if is_duplicated:
                negated = (
                    imaginary
                    if defect == "sign"
                    else op("Neg", imaginary)
                    if self.flip_coin()
                    else op("Mul", imaginary, -1.0)
                )
                swapped = self.add_pairs(negated, real, width, is_interleaved)
                result = op("Add", op("Mul", rotated, cos), op("Mul", swapped, sin))
            else:
                first = op("Add" if defect == "sign" else "Sub", op("Mul", real, cos), op("Mul", imaginary, sin))
                second = op("Add", op("Mul", real, sin), op("Mul", imaginary, cos))
                result = self.add_pairs(first, second, width, is_interleaved)
            outputs.append(result if width == WIDTH else op("Concat<axis=3>", result, self.add_slice(x, width)))
        self.expected_ops = ["RotaryEmbedding"] * 2
        return self.create_model(*outputs, rank=4)
