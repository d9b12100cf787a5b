"""Helpers to build small graphs, convert them to fp16 and evaluate the result."""

import numpy as np
import onnx
import onnx_ir as ir

import burnish
from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.graph import inference, traversal
from burnish.passes.simulation import simulate_rounding
from support.models import compute_relative_l2_error, parse_model, random_normal, run_on_cpu

FLOAT32_MIN = np.finfo(np.float32).min
FP16_ACCUMULATION_TARGET = TargetCapabilities(name="device", computes_fp16=True, accumulates_fp16=True)


def as_float32(value):
    return np.array(value, np.float32)


def as_int64(value):
    return np.array(value, np.int64)


def create_weight(seed, row_count=16, column_count=16):
    return random_normal(seed, row_count, column_count, scale=row_count**-0.5)


def create_row_feed(scale=1.0):
    return {"x": random_normal(100, 6, 16, scale=scale)}


def create_matmul_model(body, *, inputs="", outputs="float[6,16] y", trailing_text="", **keywords):
    """A graph whose body reads `h`, the product of the input `x` and the weight `w`."""
    text = f"g (float[6,16] x {inputs}) => ({outputs}) {{\n[first] h = MatMul(x, w)\n{body}\n}}\n{trailing_text}"
    return parse_model(text, **{"w": create_weight(1)} | keywords)


def find_fp16_nodes(model):
    """The nodes that compute in fp16, by name."""
    inference.annotate_model(model)
    nodes = (node for node in traversal.iter_nodes(model.graph) if node.op_type not in ("Cast", "Constant"))
    return {node.name: node for node in nodes if any(value.dtype == ir.DataType.FLOAT16 for value in node.outputs)}


def get_fp16_op_types(model):
    return [node.op_type for node in find_fp16_nodes(model).values()]


def compute_max_error(actual, expected):
    """Infinite for a changed shape or a NaN."""
    errors = [
        compute_relative_l2_error(actual[name], value) if np.shape(actual[name]) == np.shape(value) else np.inf
        for name, value in expected.items()
    ]
    return np.nan_to_num(errors, nan=np.inf).max()


def compute_simulated_error(model, source, feed):
    return compute_max_error(
        run_on_cpu(simulate_rounding(model, FP16_ACCUMULATION_TARGET), feed), run_on_cpu(source, feed)
    )


def run_fp16_pass(proto, feeds, options=None, **keys):
    """The converted model and its row of the report, from a whole run on these feeds."""
    result = burnish.apply(proto, [{"fp16": options or {}}], feeds=feeds, latency={"seconds": 0}, **keys)
    return result, result.report.rows[-1]


def get_nodes_with_reason(row, reason):
    return {name for finding in row.findings if finding.code == reason.name.lower() for name in finding.nodes}


def validate_model(model):
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    onnx.checker.check_model(proto, full_check=True)
    return proto


class ModelBuilderRegistry(dict):
    """By name, functions that each give a model and a feed. Every model has a layer that is safe in fp16."""

    def register_builder(self, builder):
        self[builder.__name__] = builder
        return builder
