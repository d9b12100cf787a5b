import subprocess
import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from burnish.engine.runtime import devices
from burnish.engine.support.errors import RecipeError
from burnish.engine.targets.registry import CPU, TARGETS, find_target
from burnish.engine.targets.session_config import create_session_config
from burnish.engine.targets.spec import TargetSpec
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("CPU", "cpu"),
        ("DmlExecutionProvider", "directml"),
        ("dml", "directml"),
        ("NvTensorRtRtxExecutionProvider", "tensorrt-rtx"),
        ("TensorRT_RTX", "tensorrt-rtx"),
        ("tensorrtexecutionprovider", "tensorrt"),
        (" CoreML ", "coreml"),
    ],
)
def test_a_target_is_found_by_any_of_its_names(spelling, name):
    assert find_target(spelling) is TARGETS[name]


def test_built_in_providers_are_spelled_as_onnx_runtime_spells_them():
    assert {target.provider for target in TARGETS.values() if not target.plugin_module} <= set(ort.get_all_providers())


def test_providers_that_upcast_fp16_do_not_claim_to_compute_in_it():
    assert [name for name, target in TARGETS.items() if not target.capabilities.computes_fp16] == ["cpu"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"provider": "tensorrt-rxt"}, "Did you mean 'tensorrt-rtx'"),
        ({"provider": "CudaExecutionProvder"}, "'CudaExecutionProvder'"),
        ({"provider": "CudaaExecutionProvider"}, "Did you mean 'CUDAExecutionProvider'"),
        ({"provider": "zzz"}, "Choose from: cpu, cuda"),
        ({"session": {"intra_op_threads": 2}}, "Did you mean 'intra_op_num_threads'"),
        ({"session": {"intra_op_num_threads": "many"}}, "intra_op_num_threads.*'many'"),
        ({"session": {"enable_mem_pattern": "no"}}, "enable_mem_pattern.*'no'"),
        ({"session": {"graph_optimization_level": "most"}}, "disable, basic, extended"),
        ({"provider": "directml", "session": {"enable_mem_pattern": True}}, "enable_mem_pattern: false"),
        ({"shapes": {"batch": (4, 1, 16)}}, r"'batch'.*\[4, 1, 16\]"),
        ({"shapes": {"batch": (1, 16)}}, r"'batch'.*\[1, 16\]"),
    ],
)
def test_invalid_target_section_names_the_key_or_valid_values(keys, message):
    with pytest.raises(ValueError, match=message):
        TargetSpec(**keys)


@pytest.mark.parametrize("level", ["basic", "ORT_ENABLE_BASIC", 1])
def test_session_options_reach_onnx_runtime(level):
    session = {"graph_optimization_level": level, "intra_op_num_threads": 1, "session.disable_prepacking": True}
    options = devices.create_session_options(create_session_config(CPU, TargetSpec(session=session).settings))
    assert options.graph_optimization_level == ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    assert options.intra_op_num_threads == 1
    assert options.get_session_config_entry("session.disable_prepacking") == "1"


def test_each_provider_gets_the_options_that_it_needs():
    configs = {name: create_session_config(target, SessionSettings()) for name, target in TARGETS.items()}
    assert configs["directml"].attributes == {"enable_mem_pattern": False, "execution_mode": "ORT_SEQUENTIAL"}
    assert configs["coreml"].options["ModelFormat"] == "MLProgram"
    assert "use_tf32" not in configs["cuda"].options


def test_user_options_override_defaults_in_the_providers_format():
    assert create_session_config(TARGETS["cuda"], SessionSettings({"use_tf32": True})).options["use_tf32"] == "1"
    assert create_session_config(TARGETS["directml"], SessionSettings({"disable_metacommands": True})).options == {
        "disable_metacommands": "true"
    }
    assert create_session_config(TARGETS["qnn"], SessionSettings({"backend_path": "gpu.so"})).options == {
        "offload_graph_io_quantization": "0",
        "backend_path": "gpu.so",
    }


def test_tensorrt_booleans_are_true_or_false_because_its_binding_rejects_digits():
    target = TARGETS["tensorrt"]
    config = create_session_config(target, SessionSettings({"trt_timing_cache_enable": True}))
    for options in (config.options, config.with_graph_capture().options, target.cache_options):
        assert {text for key, text in options.items() if key.endswith("_enable")} <= {"true", "false"}
    assert config.use_graph_capture


@pytest.mark.parametrize(
    ("options", "name"),
    [({"device_id": 0}, "Built-in (id 0001:0002)"), ({}, "Card (id 0001:0002) or Built-in (id 0001:0002)")],
)
def test_device_id_selects_the_reported_gpu_name(monkeypatch, options, name):
    """Mock devices, listed as DirectML lists them."""

    def create_gpu(device_id, description):
        device_type, metadata = SimpleNamespace(name="GPU"), {"Description": description}
        hardware = SimpleNamespace(type=device_type, metadata=metadata, vendor_id=1, device_id=2)
        return SimpleNamespace(ep_name="DmlExecutionProvider", ep_options={"device_id": device_id}, device=hardware)

    monkeypatch.setattr(ort, "get_ep_devices", lambda: [create_gpu("1", "Card"), create_gpu("0", "Built-in")])
    assert devices.get_device_name(create_session_config(TARGETS["directml"], SessionSettings(options))) == name


def test_a_cuda_graph_is_never_on_in_the_session_that_takes_new_inputs():
    config = create_session_config(TARGETS["cuda"], SessionSettings({"enable_cuda_graph": 1}))
    assert (config.options["enable_cuda_graph"], config.with_graph_capture().options["enable_cuda_graph"]) == ("0", "1")
    assert config.use_graph_capture
    assert not create_session_config(TARGETS["cuda"], SessionSettings({"enable_cuda_graph": False})).use_graph_capture


def test_a_plugins_device_is_chosen_and_not_passed_on():
    config = create_session_config(TARGETS["openvino"], SessionSettings({"device_type": "gpu", "device_id": 1}))
    assert (config.device_type, config.device_index, config.options) == ("GPU", 1, {})
    with raises_code("device_id", RecipeError):
        create_session_config(TARGETS["cuda"], SessionSettings({"device_id": "first"}))


def test_listing_targets_imports_neither_numpy_nor_onnx():
    code = """
import sys
import burnish.passes.compile, burnish.passes.tune
from burnish.engine.runtime import availability
from burnish.engine.targets import registry, spec
[(availability.check_installation(target), target.capabilities) for target in registry.TARGETS.values()]
print(*{"numpy", "onnx", "onnx_ir", "onnxruntime"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"
