from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from support.engine import invoke_cli
from support.olive import (
    create_checkpoint_config,
    create_pass_config,
    create_system_config,
    create_workflow,
    get_omitted_names,
    import_workflow,
    write_json,
)

LOADER_SCRIPT = """
import torch

def load(model_path):
    assert model_path == "small"
    return torch.nn.Linear(4, 2)
"""
RTN_OPTIONS = {"calibration_tokens": 0, "embeddings": False}


def test_surgeries_become_passes():
    surgeries = [
        {"surgeon": "RenameInputs", "old_names": ["x"], "new_names": ["image"]},
        {"surgeon": "RemoveInitializerFromInputs"},
        {"surgeon": "ReplaceAttentionMaskValue", "replacement": -50.0},
        {"surgeon": "MatMulAddToGemm"},
    ]
    result = import_workflow(create_pass_config("GraphSurgeries", surgeries=surgeries))
    assert result.recipe["passes"] == [{"rename": {"x": "image"}}, "freeze", {"mask_value": {"value": -50}}, "cleanup"]
    assert result.exit_code == 0
    assert "keeps MatMul and Add" in result.notes[0]


def test_unsigned_weights_and_16_bit_activations_carry_over():
    result = import_workflow(create_pass_config("OnnxStaticQuantization", precision="uint8", activation_type="QUInt16"))
    assert result.recipe["passes"][-1]["int8"].items() >= {("weight_type", "uint8"), ("activation_type", "uint16")}
    assert result.exit_code == 0


@pytest.mark.parametrize(("provider", "conversion"), [("CPU", []), ("CUDA", [{"fp16": {"keep_io_types": False}}])])
def test_the_model_builder_exports_fuses_and_quantizes(provider, conversion):
    result = import_workflow(
        create_pass_config("ModelBuilder", precision="int4", int4_block_size=64, int4_accuracy_level=4),
        input_model=create_checkpoint_config(task=None),
        target=create_system_config(f"{provider}ExecutionProvider"),
    )
    int4 = {"bits": 4, "block_size": 64, "symmetric": True, "accuracy_level": 4, **RTN_OPTIONS}
    assert result.recipe["passes"] == ["cleanup", "fuse", {"int4": int4}, *conversion]
    assert (result.recipe["task"], result.recipe["layout"], result.exit_code) == ("generation", "onnxruntime-genai", 0)


def test_a_weight_only_pass_precedes_the_conversion_to_fp16():
    result = import_workflow(
        create_pass_config("ModelBuilder", precision="fp16"),
        create_pass_config("OnnxKQuantQuantization", bits=8),
        create_pass_config("MatMulNBitsToQDQ"),
        input_model=create_checkpoint_config(task="automatic-speech-recognition"),
    )
    int4 = {"bits": 8, "block_size": 32, "symmetric": False, "form": "qdq", **RTN_OPTIONS}
    assert result.recipe["passes"][2:] == [{"int4": int4}, {"fp16": {"keep_io_types": False}}]
    assert (result.recipe["task"], "layout" in result.recipe) == ("encoder_decoder", False)
    assert "that library does not load" in result.notes[0]


def test_an_openvino_pipeline_needs_only_calibration_data():
    workflow = create_workflow(
        create_pass_config("OpenVINOOptimumConversion", extra_args={"device": "npu"}),
        create_pass_config("OpenVINOQuantization", data_config="captions", model_type="TRANSFORMER"),
        create_pass_config("OpenVINOIoUpdate", static=True, input_shapes=[[10, 77], [1, 3, 224, 224], [10, 77]]),
        create_pass_config("OpenVINOEncapsulation", target_device="npu"),
        input_model=create_checkpoint_config(task=None),
        target=create_system_config("OpenVINOExecutionProvider", device="npu"),
        data_configs=[{"name": "captions", "load_dataset_config": {"data_name": "org/captions"}}],
    )
    assert get_omitted_names(burnish.import_olive(workflow), changes_model=True) == ["data_configs.captions"]
    np.savez("samples.npz", x=np.zeros(1))
    result = burnish.import_olive(workflow, folder=".", data="samples.npz")
    shapes = {"input_ids": [10, 77], "pixel_values": [1, 3, 224, 224], "attention_mask": [10, 77]}
    assert result.recipe["passes"] == [{"fix_shapes": shapes}, "cleanup", {"int8": {"mode": "static"}}]
    assert (result.recipe["data"], "task" in result.recipe, result.exit_code) == ({"path": "samples.npz"}, False, 0)
    with pytest.raises(burnish.DataError, match="no data at"):
        burnish.import_olive(workflow, data="missing.npz")


@pytest.mark.parametrize("kind", ["OpenVINOQuantization", "OpenVINOEncapsulation"])
def test_openvino_passes_select_their_provider_in_a_workflow_without_a_target(kind):
    recipe = import_workflow(create_pass_config(kind, target_device="npu")).recipe
    assert recipe["target"] == {"provider": "openvino", "options": {"device_type": "NPU"}}


@pytest.mark.parametrize(
    ("sub_types", "expected"),
    [
        ([], {"relative_error": 0.1}),
        ([{"name": "accuracy", "goal": {"type": "max-degradation", "value": 0.05}}], {"top1_drop": 0.05}),
    ],
)
def test_quantization_gets_a_limit_for_8_bits_unless_the_workflow_has_a_goal(sub_types, expected):
    evaluator = {"metrics": [{"type": "accuracy", "data_config": "samples", "sub_types": sub_types}]}
    quantization = create_pass_config("OnnxDynamicQuantization")
    result = import_workflow(quantization, evaluator=evaluator, data_configs=[{"name": "samples"}])
    assert result.recipe["accuracy"] == expected
    assert ("no accuracy goal" in result.text) == (not sub_types)


def test_a_local_checkpoint_keeps_olives_output_name_and_dynamic_image_size():
    Path("checkpoint").mkdir()
    io = {"input_names": ["pixel_values"], "output_names": ["output"], "dynamic_axes": {"pixel_values": {"2": "h"}}}
    result = import_workflow(
        input_model=create_checkpoint_config(model_path="checkpoint", task="image-classification", io_config=io)
    )
    assert (result.recipe["model"], result.recipe["passes"]) == ("checkpoint", [{"rename": {"logits": "output"}}])
    assert (result.recipe["export"], result.exit_code) == ({"dynamic_axes": {"pixel_values": {"h": 2}}}, 0)


def test_an_evaluator_may_name_the_workflows_metrics():
    goal = {"name": "avg", "goal": {"type": "threshold", "value": 5}}
    metrics = [{"name": "speed", "type": "latency", "sub_types": [goal]}]
    result = import_workflow(metrics=metrics, evaluator={"metrics": ["speed"]})
    assert (result.recipe["latency"], result.exit_code) == ({"max_ms": 5}, 0)


def test_a_pytorch_model_is_exported_through_an_adapter():
    pytest.importorskip("torch", reason="exporting needs the export extra")
    Path("net.py").write_text(LOADER_SCRIPT, encoding="utf-8")
    io = {"input_names": ["features"], "input_shapes": [[3, 4]], "output_names": ["scores"]}
    model = {"type": "PyTorchModel", "model_path": "small", "model_script": "net.py", "model_loader": "load"}
    workflow = write_json(create_workflow(input_model=model | {"io_config": io}, output_dir="out"))
    assert "--output" in invoke_cli("import-olive", workflow).stderr
    assert invoke_cli("import-olive", workflow, "--output", "recipes/net.yaml").exit_code == 0
    assert burnish.run("recipes/net.yaml", evaluate=False).verdict == "unverified"
    graph = onnx.load("out/model.onnx").graph
    assert [value.name for value in (*graph.input, *graph.output)] == ["features", "scores"]
    assert graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
