"""Graphs of any number of equal blocks, on which each pass has work in proportion, and the time of a pass on them."""

import gc
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

import burnish

_WIDTH = 64
_FEED_COUNT = 4


@dataclass(frozen=True)
class Block:
    """Nodes from `$x` to `$y`, in ONNX's text form. A name that starts with `$` belongs to one block."""

    inputs: str
    output_shape: str
    text: str
    weight_shapes: Mapping[str, tuple[int, ...]]
    constants: Mapping[str, np.ndarray]

    @property
    def node_count(self) -> int:
        return len(re.findall(r"^\s*\S+ = ", self.text, re.MULTILINE))


def _project_heads(name: str) -> str:
    return f"""
        ${name}0 = MatMul($normalized, $w{name})
        ${name}1 = Add($bias, ${name}0)
        ${name}2 = Reshape(${name}1, $head_shape)
        ${name} = Transpose <perm = [0, 2, 1, 3]> (${name}2)"""


def _rotate_heads(name: str) -> str:
    return f"""
        ${name}_low = Slice(${name}, zero, half, last)
        ${name}_high = Slice(${name}, half, end, last)
        ${name}_negated = Neg(${name}_high)
        ${name}_swapped = Concat <axis = -1> (${name}_negated, ${name}_low)
        ${name}_cos = Mul(${name}, $cos)
        ${name}_sin = Mul(${name}_swapped, $sin)
        ${name}_rotated = Add(${name}_cos, ${name}_sin)"""


TRANSFORMER = Block(
    f"float[batch,tokens,{_WIDTH}] x, bool[batch,1,1,tokens] mask, float[tokens,8] angles",
    f"[batch,tokens,{_WIDTH}]",
    f"""
        $normalized = LayerNormalization($x, $gain, $bias)
        $tokens = Shape <end = 2> ($normalized)
        $head_shape = Concat <axis = 0> ($tokens, heads)
        $angles = Concat <axis = 1> (angles, angles)
        $cos = Cos($angles)
        $sin = Sin($angles)
        {"".join(map(_project_heads, "qkv"))}
        {"".join(map(_rotate_heads, "qk"))}
        $keys = Transpose <perm = [0, 1, 3, 2]> ($k_rotated)
        $products = MatMul($q_rotated, $keys)
        $scores = Mul($products, quarter)
        $lowest = Constant <value = float {{-3.4e38}}> ()
        $masked = Where(mask, $scores, $lowest)
        $weights = Softmax($masked)
        $heads = MatMul($weights, $v)
        $transposed = Transpose <perm = [0, 2, 1, 3]> ($heads)
        $shape = Shape($x)
        $merged = Reshape($transposed, $shape)
        $projected = MatMul($merged, $wo)
        $gate = Gelu($projected)
        $copy = Identity($gate)
        $y = Add($x, $copy)""",
    {"gain": (_WIDTH,), "bias": (_WIDTH,), **dict.fromkeys(("wq", "wk", "wv", "wo"), (_WIDTH, _WIDTH))},
    {
        "quarter": np.float32(0.25),
        "heads": np.int64([4, 16]),
        **{name: np.int64([value]) for name, value in {"zero": 0, "half": 8, "end": 16, "last": -1}.items()},
    },
)
CONVOLUTIONAL = Block(
    "float[batch,3,8,8] x",
    "[batch,3,8,8]",
    """
        $reduced = Conv <strides = [2, 2]> ($x, $down)
        $normalized = BatchNormalization($reduced, ones, $shift, $shift, ones)
        $rectified = Relu($normalized)
        $mixed = Conv($rectified, $mix)
        $gated = HardSwish($mixed)
        $enlarged = ConvTranspose <strides = [2, 2]> ($gated, $up)
        $y = Add($x, $enlarged)""",
    {"down": (16, 3, 2, 2), "shift": (16,), "mix": (16, 16, 1, 1), "up": (16, 3, 2, 2)},
    {"ones": np.ones(16, np.float32)},
)
DETECTOR = Block(
    "float[1,84,200] x",
    "[1,84,200]",
    """
        $product = Mul($mix, $x)
        $y = Sigmoid($product)""",
    {"mix": (84, 1)},
    {},
)


def write_blocks(path: Path, block: Block, count: int, *, is_chain: bool, lists_weights: bool) -> None:
    """Write `count` blocks in one chain, or side by side with an output each. The outputs are `y_0` and so on."""
    generator, bodies, arrays = np.random.default_rng(0), [], dict(block.constants)
    for index in range(count):
        source = f"y_{index + 1}" if is_chain and index + 1 < count else "x"
        bodies.append(re.sub(r"\$(\w+)", rf"\1_{index}", re.sub(r"\$x\b", source, block.text)))
        for name, shape in block.weight_shapes.items():
            arrays[f"{name}_{index}"] = 0.1 * generator.standard_normal(shape, np.float32)
    outputs = ", ".join(f"float{block.output_shape} y_{index}" for index in range(1 if is_chain else count))
    header = '<ir_version: 10, opset_import: ["": 20]>'
    model = onnx.parser.parse_model(f"{header} g ({block.inputs}) => ({outputs}) {{ {' '.join(reversed(bodies))} }}")
    for name, array in arrays.items():
        model.graph.initializer.append(tensor := onnx.numpy_helper.from_array(array, name))
        if lists_weights:
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    onnx.save(model, path)


@dataclass(frozen=True)
class PassCase:
    block: Block
    create_options: Callable[[int], object] = lambda output_count: {}
    is_evaluated: bool = False
    target: str = "cpu"


PASS_CASES = {
    "cleanup": PassCase(TRANSFORMER),
    "cleanup, convolutions": PassCase(CONVOLUTIONAL),
    "conv_transpose": PassCase(CONVOLUTIONAL, lambda _: {"mode": "subpixel"}),
    "fix_shapes": PassCase(TRANSFORMER, lambda _: {"batch": 1, "tokens": 8}),
    "opset, down": PassCase(TRANSFORMER, lambda _: 11),
    "opset, function bodies": PassCase(CONVOLUTIONAL, lambda _: 13),
    "opset, up": PassCase(TRANSFORMER, lambda _: 23),
    "mask_value": PassCase(TRANSFORMER),
    "fuse": PassCase(TRANSFORMER, lambda _: {"force": True}),
    "fp16": PassCase(TRANSFORMER),
    "bf16": PassCase(TRANSFORMER, target="cuda"),
    "onnxconverter_fp16": PassCase(TRANSFORMER),
    "int8, dynamic": PassCase(TRANSFORMER),
    "int4": PassCase(TRANSFORMER),
    "select": PassCase(TRANSFORMER, lambda count: [f"v_{index}" for index in range(0, count, 2)]),
    "rename": PassCase(CONVOLUTIONAL, lambda count: {f"y_{index}": f"z_{index}" for index in range(count)}),
    "freeze": PassCase(CONVOLUTIONAL),
    "preprocess": PassCase(CONVOLUTIONAL, lambda _: {"mean": 0.5, "std": 0.5}),
    "softmax": PassCase(CONVOLUTIONAL, lambda _: "y_0"),
    "top_k": PassCase(CONVOLUTIONAL, lambda _: {"output": "y_0"}),
    "nms": PassCase(DETECTOR, lambda _: {"boxes": "y_0", "scores": "y_0"}),
    "fp16, evaluated": PassCase(TRANSFORMER, is_evaluated=True),
    "int8, static, evaluated": PassCase(CONVOLUTIONAL, lambda _: {"mode": "static"}, is_evaluated=True),
    "int4, evaluated": PassCase(TRANSFORMER, is_evaluated=True),
    "tune, evaluated": PassCase(CONVOLUTIONAL, is_evaluated=True),
}
"""By label, which starts with the name of the pass. `compile` needs a device, whose compiler sets its time."""


def _create_feeds(path: Path) -> list[dict[str, np.ndarray]]:
    generator, types = (
        np.random.default_rng(1),
        {info.name: info.type.tensor_type for info in onnx.load(path).graph.input},
    )
    return [
        {
            name: generator.random([dim.dim_value or 2 for dim in tensor_type.shape.dim]).astype(
                onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            )
            for name, tensor_type in types.items()
        }
        for _ in range(_FEED_COUNT)
    ]


def measure_pass_seconds(label: str, node_count: int, is_chain: bool, directory: Path) -> float:
    """Return the CPU time of one job through the API, from reading the model to writing the report."""
    case, name = PASS_CASES[label], label.split(",")[0]
    count = node_count // case.block.node_count
    write_blocks(path := directory / "model.onnx", case.block, count, is_chain=is_chain, lists_weights=name == "freeze")
    recipe = {"model": path, "target": case.target, "passes": [{name: case.create_options(1 if is_chain else count)}]}
    if case.is_evaluated:
        recipe |= {"accuracy": {"relative_error": 100}, "latency": {"seconds": 0}}
    feeds = _create_feeds(path) if case.is_evaluated else None
    gc.collect()
    start = time.process_time()
    report = burnish.run(recipe, feeds=feeds, output=directory / "out", evaluate=case.is_evaluated, cache=False)
    seconds = time.process_time() - start
    assert report.rows[-1].status != "unchanged" or name == "tune", f"{label} had no work: {report.rows[-1].summary}"
    return seconds
