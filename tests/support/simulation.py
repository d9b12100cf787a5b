"""Sessions with the runtime's optimisations on, which is where a careless simulation loses its rounding."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from burnish.passes.capabilities import TargetCapabilities
from burnish.passes.simulation import simulate_rounding
from support.models import parse_model, to_ir

FP16_ACCUMULATION_TARGET = TargetCapabilities(name="device", computes_fp16=True, accumulates_fp16=True)


class OptimizedSession:
    def __init__(self, model):
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options)

    def run(self, feed, names=None):
        names = names or [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, dict(feed)), strict=True))

    def close(self):
        del self._session


def to_fp16(values):
    return np.asarray(values, np.float16)


def run_simulated(text, feed, target=None, node_names=None, **parts):
    return OptimizedSession(
        simulate_rounding(to_ir(parse_model(text, **parts)), target or TargetCapabilities(), node_names)
    ).run(feed)
