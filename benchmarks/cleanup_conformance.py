"""Run cleanup on every operator test case that the onnx package generates and ONNX Runtime passes.

    python benchmarks/cleanup_conformance.py [--opset VERSION ...] [NAME_PART]

Each case runs as it is, with its later inputs as constants, and with all inputs as constants. The shape of each
output is made an output too, so that a shape which cleanup gets wrong shows as a wrong result.
With `--opset`, the cases go through the `opset` pass instead, which may refuse but must not change a result.
"""

import argparse
import sys
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from burnish.passes.base import PassError
from burnish.passes.cleanup import Cleanup
from burnish.passes.opset import Opset
from support.models import NoEvalContext, run_on_cpu, to_ir


def outputs_match(actual, expected, rtol, atol):
    if isinstance(expected, onnx.TensorProto):
        expected = onnx.numpy_helper.to_array(expected)
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(
            outputs_match(*pair, rtol, atol) for pair in zip(actual, expected, strict=True)
        )
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        return False
    if expected.dtype.kind == "f":
        rtol, atol = (max(tolerance, np.finfo(expected.dtype).eps) for tolerance in (rtol, atol))  # One ulp of fp16.
        return np.allclose(actual, expected, rtol, atol, equal_nan=True)
    return np.array_equal(actual, expected)


def create_variant(case, kept_input_count, dynamic):
    """The case's model and feed, with the inputs after the first `kept_input_count` made constants."""
    model, feed = onnx.ModelProto.FromString(case.model.SerializeToString()), {}
    graph = model.graph
    model.ir_version = max(model.ir_version, 4)
    for index, (info, data) in enumerate(zip(list(graph.input), case.data_sets[0][0], strict=False)):
        data = onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data
        is_tensor = info.type.HasField("tensor_type")
        if is_tensor and index >= kept_input_count:
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), info.name))
            graph.input.remove(info)
            continue
        feed[info.name] = np.asarray(data) if is_tensor else data
        for axis, dim in enumerate(info.type.tensor_type.shape.dim if dynamic else ()):
            dim.dim_param = f"{info.name}_{axis}"
    if any(opset.domain == "" for opset in model.opset_import):
        for info in [info for info in graph.output if info.type.HasField("tensor_type")]:
            graph.node.append(onnx.helper.make_node("Shape", [info.name], [f"{info.name}_shape"]))
            graph.output.append(
                onnx.helper.make_tensor_value_info(f"{info.name}_shape", onnx.TensorProto.INT64, [None])
            )
    return model, feed


def check_case(pass_instance, case, kept_input_count, dynamic):
    """One word for what happened, or the fault."""
    try:
        model, feed = create_variant(case, kept_input_count, dynamic)
        before = run_on_cpu(model, feed)
        pairs = zip(before.values(), case.data_sets[0][1], strict=False)
        if not all(outputs_match(*pair, case.rtol, case.atol) for pair in pairs):
            return "runtime fails it"
    except Exception:
        return "runtime fails it"
    try:
        outcome = pass_instance.run(to_ir(model), NoEvalContext())
        after = run_on_cpu(outcome.model, feed) if outcome.changed else before
    except PassError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAULT: {error!r:.300}"
    if list(after) != list(before) or not all(outputs_match(after[name], before[name], 1e-5, 1e-5) for name in before):
        return f"FAULT: another result after {outcome.summary} {dict(outcome.counts)}"
    return "changed and right" if outcome.changed else "unchanged"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name_part", nargs="?", default="")
    parser.add_argument("--opset", type=int, action="append", default=[])
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in collect_testcases(None) if arguments.name_part in case.name]
    trials = [(Opset(version=version), 1, False) for version in arguments.opset] or [
        (Cleanup(), kept_input_count, dynamic)
        for kept_input_count, dynamic in ((sys.maxsize, False), (1, False), (1, True), (0, False))
    ]
    verdict_counts = Counter()
    for case in cases:
        for pass_instance, kept_input_count, dynamic in trials:
            verdict = check_case(pass_instance, case, kept_input_count, dynamic)
            verdict_counts[verdict.split(":")[0]] += 1
            if verdict.startswith("FAULT"):
                print(
                    case.name, pass_instance, f"kept_inputs={kept_input_count} dynamic={dynamic}", verdict, flush=True
                )
    print(f"{len(cases)} cases, {len(trials)} ways each: {dict(verdict_counts)}")
    return 1 if verdict_counts["FAULT"] else 0


if __name__ == "__main__":
    sys.exit(main())
