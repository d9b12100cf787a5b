"""Measure how a device computes floats, with graphs whose results differ by number format.

Each graph uses MatMul or Conv, whose results a provider stores in memory. A compiler may keep the intermediate
results of elementwise nodes in fp32 registers, so they do not reveal the format.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ..results.placement import DeviceArithmetic

type Feed = Mapping[str, Any]
type ModelRunner = Callable[[onnx.ModelProto, Feed], Mapping[str, Any] | None]
"""Returns the outputs by name, or None if the device rejects the model or leaves a MatMul or Conv to the CPU."""

_WIDTH = 128
"""Large enough for kernel heuristics to select tensor cores."""
_ACCUMULATION_DEPTH = 1024
_MAX_OUTPUT_ROUNDING_ERROR = 5e-4
"""Rounding the output alone gives a relative error of 2.1e-4, and an fp16 accumulator several times that."""
_MAX_FP32_ERROR, _MAX_TF32_ERROR = 2e-5, 1e-3


def measure_arithmetic(run_model: ModelRunner) -> DeviceArithmetic:
    fp32, fp16, bf16 = (_run_probe(run_model, name) for name in ("FLOAT", "FLOAT16", "BFLOAT16"))
    return DeviceArithmetic(
        fp32_format=_classify_fp32_format(fp32),
        computes_fp16=fp16 is not None and fp16["overflow"] > 0.1,
        accumulates_fp16=fp16 is not None and max(fp16["product"], fp16["convolution"]) > _MAX_OUTPUT_ROUNDING_ERROR,
        computes_bf16=bf16 is not None and bf16["cancellation"] > 0.1,
    )


def _classify_fp32_format(errors: Mapping[str, float] | None) -> str:
    if errors is None:
        return "fp32"
    if errors["overflow"] > 0.1:
        return "fp16"
    error = max(errors["product"], errors["convolution"])
    return "fp32" if error < _MAX_FP32_ERROR else "tf32" if error < _MAX_TF32_ERROR else "bf16"


def _run_probe(run_model: ModelRunner, type_name: str) -> dict[str, float] | None:
    """Return the relative L2 error of each output of the probe graph, computed in `type_name`."""
    model, feed, expected = build_probe_model(type_name)
    outputs = run_model(model, feed)
    if outputs is None:
        return None
    with np.errstate(all="ignore"):
        errors = {
            name: np.linalg.norm(outputs[name] - exact) / np.linalg.norm(exact) for name, exact in expected.items()
        }
    return {name: float(np.nan_to_num(error, nan=np.inf)) for name, error in errors.items()}


def build_probe_model(type_name: str) -> tuple[onnx.ModelProto, Feed, Feed]:
    """Return a model with fp32 inputs and outputs that computes in `type_name`, its feed, and the exact outputs."""
    element_type = onnx.TensorProto.DataType.Value(type_name)
    dtype, random = helper.tensor_dtype_to_np_dtype(element_type), np.random.default_rng(0)
    nodes, weights, feed, expected = [], [], {}, {}

    def add_chain(name: str, op_type: str, x: Any, *matrices: Any) -> None:
        """Add `x @ matrices[0]`, with a Relu before each further product so that they cannot be merged."""
        x, *operands = (np.asarray(array).astype(dtype) for array in (x, *matrices))
        exact, value = x.astype(np.float64), f"{name}_cast"
        nodes.append(helper.make_node("Cast", [f"{name}_input"], [value], f"{name}_cast", to=element_type))
        for index, matrix in enumerate(operands):
            if index:
                nodes.append(helper.make_node("Relu", [value], [value := f"{name}_relu"], value))
            exact = exact @ matrix.astype(np.float64)
            weight = matrix.T[:, :, None, None] if op_type == "Conv" else matrix
            weights.append(numpy_helper.from_array(np.ascontiguousarray(weight), f"{name}_weight_{index}"))
            nodes.append(helper.make_node(op_type, [value, weights[-1].name], [value := f"{name}_{index}"], value))
        nodes.append(helper.make_node("Cast", [value], [name], name, to=onnx.TensorProto.FLOAT))
        if op_type == "Conv":  # A 1 x 1 Conv over the rows as pixels.
            x, exact = (array.T.reshape(1, array.shape[1], 8, -1) for array in (x, exact))
        feed[f"{name}_input"], expected[name] = np.ascontiguousarray(x, np.float32), exact

    identity, ones = np.eye(_WIDTH), np.ones((_WIDTH, _WIDTH))
    # The intermediate result is 262144, four times the largest fp16 number.
    add_chain("overflow", "MatMul", 512 * ones, 4 * ones, identity / 512)
    # The intermediate results alternate between 1 and 1 + 2^-9, which bf16 rounds to 1. The output is their difference.
    odd_columns = np.arange(_WIDTH) % 2
    offsets = np.vstack([np.ones(_WIDTH), odd_columns * 2.0**-9, np.zeros((_WIDTH - 2, _WIDTH))])
    add_chain("cancellation", "MatMul", ones, offsets, ones * (2 * odd_columns - 1)[:, None])
    x = random.standard_normal((_WIDTH // 2, _ACCUMULATION_DEPTH))
    matrix = random.standard_normal((_ACCUMULATION_DEPTH, _WIDTH // 2)) * _ACCUMULATION_DEPTH**-0.5
    add_chain("product", "MatMul", x, matrix)
    if type_name != "BFLOAT16":  # Conv has no bf16 type before opset 22.
        add_chain("convolution", "Conv", x, matrix)

    inputs, outputs = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, array.shape) for name, array in arrays.items()]
        for arrays in (feed, expected)
    )
    graph = helper.make_graph(nodes, f"{type_name.lower()}_probe", inputs, outputs, weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), feed, expected
