"""Small models and a real pass context, for tests of every part."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

from burnish.passes.capabilities import SessionSettings, TargetCapabilities
from burnish.passes.context import InferenceError
from burnish.passes.graph import normalization, traversal


def random_normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32)


def parse_model(text, *, opset=17, ir_version=8, domains=(), **initializers):
    """A ModelProto from ONNX's text form, with the keyword arguments as its initializers."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{imports}]>\n{text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return model


def to_ir(proto):
    """The model as a pass receives it."""
    model = ir.serde.deserialize_model(onnx.ModelProto.FromString(proto.SerializeToString()))
    normalization.normalize_model(model)
    return model


def run_on_cpu(model, feed):
    """The outputs by name from the plain CPU provider, which computes most fp16 operators in fp32."""
    proto = ir.to_proto(model) if isinstance(model, ir.Model) else model
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = ort.InferenceSession(proto.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, dict(feed)), strict=True))


def list_op_types(model):
    return [node.op_type for node in traversal.iter_nodes(model.graph)]


def compute_relative_l2_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-30)


class NoEvalContext:
    """The context of a run with `--no-eval`."""

    bench = None
    other_component_bytes = (0, 0)
    settings = SessionSettings()

    def __init__(self, target=None):
        self.target = target or TargetCapabilities()
        self.axis_ranges = {}

    def compute(self, model, feed):
        try:
            return run_on_cpu(model, feed)
        except Exception as error:
            raise InferenceError(str(error)) from error

    def set_status(self, text):
        pass


def apply_pass(step, proto, target=None):
    """Run one pass from structure alone, and hold its result to the full ONNX check."""
    outcome = step.run(to_ir(proto), NoEvalContext(target))
    onnx.checker.check_model(ir.to_proto(outcome.model), full_check=True)
    return outcome
