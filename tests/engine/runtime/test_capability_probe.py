"""The capability probe, on real providers and on the simulation of others."""

import onnx_ir as ir
import pytest

from burnish.engine.results.placement import DeviceArithmetic
from burnish.engine.runtime import availability, device_probe
from burnish.engine.runtime.capability_probe import measure_arithmetic
from burnish.engine.targets.registry import TARGETS
from burnish.engine.targets.spec import TargetSpec
from burnish.passes.simulation import simulate_rounding
from burnish.passes.simulation.lowering import lower_fp32_nodes
from support.models import run_on_cpu, to_ir
from support.targets import needs_qnn, needs_webgpu


def test_the_cpu_provider_hides_fp16():
    def run_model(model, feed):
        has_kernels = model.graph.initializer[0].data_type != ir.DataType.BFLOAT16
        return run_on_cpu(model, feed) if has_kernels else None

    assert measure_arithmetic(run_model) == DeviceArithmetic("fp32", False, False, False)


@pytest.mark.parametrize(
    ("name", "fp32_format", "accumulates"),
    [("cuda", "tf32", False), ("cuda", "bf16", False), ("tensorrt", "fp16", True), ("tensorrt", "fp32", True)],
)
def test_the_probe_recovers_simulated_capabilities(name, fp32_format, accumulates):
    def run_model(model, feed):
        lowered = lower_fp32_nodes(to_ir(model), TARGETS[name], fp32_format)
        return run_on_cpu(simulate_rounding(lowered, TARGETS[name]), feed)

    assert measure_arithmetic(run_model) == DeviceArithmetic(fp32_format, True, accumulates, True)


@pytest.mark.parametrize("name", [pytest.param("webgpu", marks=needs_webgpu), pytest.param("qnn", marks=needs_qnn)])
def test_declared_capabilities_are_those_of_the_device(name):
    target = TARGETS[name]
    expected = DeviceArithmetic(target.fp32_format, True, target.accumulates_fp16, target.computes_bf16)
    assert availability.probe_arithmetic(TargetSpec(provider=name), True) == expected


def test_the_probe_overrides_declared_capabilities(monkeypatch):
    monkeypatch.setattr(device_probe, "probe_arithmetic", lambda *_: DeviceArithmetic("fp32", False, False, False))
    spec = TargetSpec(provider="openvino")
    probed, declared = (availability.resolve_target(spec, is_on_target) for is_on_target in (True, False))
    assert (probed.computes_fp16, probed.fp32_format, probed.mixed_fp32_format) == (False, "fp32", "fp32")
    assert (declared.computes_fp16, declared.fp32_format) == (True, "fp16")
