"""Every mix of precisions loads with ONNX Runtime's default optimizations, whose fusions absorb Casts."""

import random
from itertools import combinations

import onnx_ir as ir
import onnxruntime as ort
import pytest

from burnish.passes.fp16.convert import PrecisionPlan, apply_precision_plan
from burnish.passes.precision.preparation import prepare_model
from support.fp16_fusion_graphs import FUSED_PATTERNS, build_fused_graph
from support.models import compute_relative_l2_error, random_normal, run_on_cpu, to_ir


def list_mixes(names):
    """Each run of consecutive nodes, its complement, and some random subsets."""
    runs = [frozenset(names[start:end]) for start, end in combinations(range(len(names) + 1), 2)]
    generator = random.Random(0)
    subsets = [frozenset(generator.sample(names, len(names) // 2)) for _ in range(10)]
    return {*runs, *(frozenset(names) - each for each in runs), *subsets}


@pytest.mark.parametrize("name", FUSED_PATTERNS)
def test_every_mix_loads_and_is_accurate(name):
    proto, feed = build_fused_graph(name), {"x": random_normal(0, 1, 6, 16)}
    source, expected = to_ir(proto), run_on_cpu(proto, feed)["y"]
    prepare_model(source)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for fp16_nodes in list_mixes([node.name for node in source.graph]):
        model = source.clone()
        apply_precision_plan(model, PrecisionPlan(fp16_nodes=fp16_nodes))
        session = ort.InferenceSession(ir.to_proto(model).SerializeToString(), options, ["CPUExecutionProvider"])
        assert compute_relative_l2_error(session.run(None, feed)[0], expected) < 0.02, sorted(fp16_nodes)
