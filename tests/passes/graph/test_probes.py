import json
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from burnish.passes.graph import serialization, traversal
from burnish.passes.graph.probe_builder import ProbeBuilder
from support.models import parse_model, random_normal


def test_each_probe_runs_before_the_next_model_node(tmp_path):
    """Otherwise every probed value would stay in memory until the end of the run."""
    model = serialization.from_proto(
        parse_model("g (float[n] x) => (float[n] y) { a = Sin(x)  b = Cos(a)  y = Tan(b) }")
    )
    builder = ProbeBuilder(traversal.NameGenerator(model), model.opset_imports[""], "probe")
    values, two = [node.outputs[0] for node in model.graph], builder.to_value(2.0)
    probes = [builder.add_op("Size", value) for value in values]
    probes += [builder.add_op("Mul", value, two) for value in values]
    for probe in probes:
        probe.dtype = ir.DataType.INT64 if probe.producer().op_type == "Size" else ir.DataType.FLOAT
    builder.attach_as_probes(model.graph)
    model.graph.outputs.extend(probes)

    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(serialization.to_proto(model).SerializeToString(), options)
    session.run(None, {"x": random_normal(0, 5)})
    events = json.loads(Path(session.end_profiling()).read_bytes())
    order = [event["args"]["op_name"] for event in events if event["name"].endswith("_kernel_time")]
    assert order[::3] == ["Sin", "Cos", "Tan"]
