from pathlib import Path

import onnx
import pytest

import burnish
from support.engine import create_dense_model, save_model
from support.olive import (
    create_checkpoint_config,
    create_pass_config,
    create_system_config,
    get_omitted_names,
    import_workflow,
)

OLIVE_INT8 = {"per_channel": False}
STATIC = {"mode": "static", **OLIVE_INT8, "activation_type": "int8", "calibration": "minmax"}


@pytest.mark.parametrize(
    ("given", "passes"),
    [
        (create_pass_config("OnnxFloatToFloat16"), [{"fp16": {"keep_io_types": False}}]),
        (create_pass_config("onnxfloattofloat16", config={"keep_io_types": True}), [{"fp16": {"keep_io_types": True}}]),
        (
            create_pass_config(
                "OnnxFloatToFloat16", keep_io_types="DEFAULT_VALUE", max_finite_val=1e4, op_block_list=None
            ),
            [{"fp16": {"keep_io_types": False}}],
        ),
        (
            create_pass_config("OnnxFloatToFloat16", keep_io_types="true", max_finite_val="1e4"),
            [{"fp16": {"keep_io_types": True}}],
        ),
        (create_pass_config("OnnxPeepholeOptimizer"), ["cleanup"]),
        (create_pass_config("OnnxQuantizationPreprocess"), ["cleanup"]),
        (create_pass_config("OnnxOpVersionConversion", target_opset="19"), [{"opset": {"version": 19}}]),
        (create_pass_config("DynamicToFixedShape", dim_param=["batch"], dim_value=[2]), [{"fix_shapes": {"batch": 2}}]),
        (
            create_pass_config("DynamicToFixedShape", input_name=["name"], input_shape=[[1, 3]]),
            [{"fix_shapes": {"name": [1, 3]}}],
        ),
        (create_pass_config("OnnxDynamicQuantization"), ["cleanup", {"int8": {"mode": "dynamic", **OLIVE_INT8}}]),
        (create_pass_config("OnnxQuantization", quant_preprocess=False, precision="INT8"), [{"int8": STATIC}]),
        (
            create_pass_config(
                "OnnxStaticQuantization", activation_type="uint8", calibrate_method="Percentile", per_channel=True
            ),
            [
                "cleanup",
                {"int8": STATIC | {"activation_type": "uint8", "calibration": "percentile", "per_channel": True}},
            ],
        ),
        (create_pass_config("OrtSessionParamsTuning"), [{"tune": {"io_binding": False}}]),
    ],
)
def test_a_pass_is_imported_with_olives_defaults(given, passes):
    result = import_workflow(given)
    assert (result.recipe["passes"], result.omissions, result.exit_code) == (passes, (), 0)


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (create_pass_config("GraphSurgeries", surgeries=[{"surgeon": "RemoveQDQ"}]), "passes.p0.surgeries"),
        (create_pass_config("OrtTransformersOptimization", input_int32=True), "passes.p0.input_int32"),
        (create_pass_config("OnnxOpVersionConversion"), "passes.p0"),
        (create_pass_config("EPContextBinaryGenerator"), "passes.p0"),
        (create_pass_config("OnnxFloatToFloat16", keep_io_type=True), "passes.p0.keep_io_type"),
        (create_pass_config("OnnxFloatToFloat16", config={"novel": 1}), "passes.p0.novel"),
        (create_pass_config("OnnxFloatToFloat16", keep_io_types=["logits"]), "passes.p0.keep_io_types"),
        (create_pass_config("OnnxFloatToFloat16", max_finite_val=100), "passes.p0.max_finite_val"),
        (create_pass_config("OnnxDynamicQuantization", per_channel="SEARCHABLE_VALUES"), "passes.p0.per_channel"),
        (create_pass_config("OnnxDynamicQuantization", per_channel=[True, False]), "passes.p0.per_channel"),
        (create_pass_config("OnnxDynamicQuantization", precision="int16"), "passes.p0.precision"),
        (
            create_pass_config("OnnxDynamicQuantization", extra_options={"MatMulConstBOnly": False}),
            "passes.p0.extra_options",
        ),
        (create_pass_config("OnnxStaticQuantization", activation_type="uint4"), "passes.p0.activation_type"),
        (create_pass_config("OnnxStaticQuantization", calibrate_method="Entropy"), "passes.p0.calibrate_method"),
        (create_pass_config("OnnxStaticQuantization", quant_format="QOperator"), "passes.p0.quant_format"),
    ],
)
def test_what_would_change_the_model_is_named_and_gives_exit_code_2(given, name):
    result = import_workflow(given)
    assert (get_omitted_names(result, changes_model=True), result.exit_code) == ([name], 2)
    assert f"#   {name}: " in result.text


def test_what_leaves_the_model_alone_is_named_and_gives_exit_code_0():
    result = import_workflow(
        create_pass_config("OnnxPeepholeOptimizer", save_as_external_data=True),
        create_pass_config("AddOliveMetadata"),
        cache_dir="c",
    )
    assert get_omitted_names(result) == ["passes.p0.save_as_external_data", "passes.p1", "cache_dir"]
    assert result.exit_code == 0


@pytest.mark.parametrize(("search", "exit_code"), [(False, 0), (True, 2), ({"sampler": "tpe"}, 2)])
def test_alternatives_matter_only_to_a_search(search, exit_code):
    result = import_workflow(
        [create_pass_config("OnnxPeepholeOptimizer"), create_pass_config("OnnxFloatToFloat16")], search_strategy=search
    )
    assert (result.recipe["passes"], result.exit_code) == (["cleanup"], exit_code)
    assert "passes.p0[1]" in get_omitted_names(result)


@pytest.mark.parametrize(
    ("lists", "in_fp16"),
    [
        ({"op_block_list": ["MatMul", "Softmax"]}, {"conv"}),
        ({"node_block_list": ["head", "gone"]}, {"conv", "hidden"}),
        ({"op_include_list": ["MatMul"]}, {"hidden", "head"}),
        ({"node_include_list": ["head"]}, {"head"}),
        ({"op_include_list": ["MatMul"], "node_block_list": ["head"]}, {"hidden"}),
        ({"op_block_list": ["Conv"], "node_include_list": ["conv", "hidden"]}, {"hidden"}),
    ],
)
def test_block_and_include_lists_choose_the_same_nodes_as_in_olive(lists, in_fp16):
    result = import_workflow(create_pass_config("OnnxFloatToFloat16", **lists), output_dir="out")
    assert result.exit_code == 0
    burnish.run(result.recipe, evaluate=False)
    graph = onnx.load("out/model.onnx").graph
    halves = {tensor.name for tensor in graph.initializer if tensor.data_type == onnx.TensorProto.FLOAT16}
    assert {node.name for node in graph.node if halves & set(node.input)} == in_fp16


def test_lists_apply_to_the_model_as_earlier_passes_leave_it():
    save_model(create_dense_model())
    result = import_workflow(
        create_pass_config("OnnxPeepholeOptimizer"),
        create_pass_config("OnnxFloatToFloat16", op_include_list=["MatMul"]),
    )
    assert result.recipe["passes"] == ["cleanup", {"fp16": {"keep_io_types": False, "keep_ops": ["Relu"]}}]


def test_imported_quantization_runs_and_leaves_out_what_olive_would():
    result = import_workflow(
        create_pass_config("OnnxDynamicQuantization", op_types_to_quantize=["MatMul"], nodes_to_exclude=["head"])
    )
    options = result.recipe["passes"][0]["int8"]
    assert (options["keep_nodes"], "Conv" in options["keep_ops"]) == (["head"], True)
    assert burnish.run(result.recipe, evaluate=False).verdict == "unverified"


def test_without_the_model_an_include_list_cannot_be_imported():
    Path("model.onnx").unlink()
    result = import_workflow(
        create_pass_config("OnnxFloatToFloat16", op_include_list=["Conv"], node_block_list=["head"])
    )
    assert result.recipe["passes"] == [{"fp16": {"keep_io_types": False, "keep_nodes": ["head"]}}]
    assert get_omitted_names(result, changes_model=True) == ["passes.p0.op_include_list"]


def test_the_transformers_optimizers_fp16_keeps_inputs_in_fp32():
    result = import_workflow(create_pass_config("OrtTransformersOptimization", float16=True, force_fp32_ops=["Relu"]))
    assert result.recipe["passes"] == ["cleanup", "fuse", {"fp16": {"keep_io_types": True, "keep_ops": ["Relu"]}}]


def test_the_transformers_optimizers_options_switch_fusions():
    options = {"enable_skip_layer_norm": False, "enable_gelu_approximation": True, "use_multi_head_attention": True}
    result = import_workflow(
        create_pass_config("OrtTransformersOptimization", model_type="bert", num_heads=12, optimization_options=options)
    )
    assert result.recipe["passes"] == ["cleanup", {"fuse": {"skip_norm": False, "approximate_gelu": True}}]
    assert result.exit_code == 0


def test_tuning_gives_its_fixed_settings_to_the_target():
    tuning = create_pass_config(
        "OrtSessionParamsTuning",
        io_bind=True,
        enable_cuda_graph=False,
        provider_options_list={"device_id": 1},
        intra_thread_num_list=[2],
        opt_level_list=[1, 99],
        execution_mode_list=7,
        extra_session_config={"session.disable_prepacking": "1"},
    )
    result = import_workflow(tuning, target=create_system_config("CUDAExecutionProvider"))
    assert result.recipe["target"] == {
        "provider": "cuda",
        "options": {"device_id": 1, "enable_cuda_graph": False},
        "session": {"session.disable_prepacking": "1", "intra_op_num_threads": 2},
    }
    assert result.recipe["passes"] == [{"tune": {"io_binding": True}}]
    assert get_omitted_names(result, changes_model=False) == [
        "passes.p0.execution_mode_list",
        "passes.p0.opt_level_list",
    ]


def test_a_context_binary_is_compiled():
    generator = create_pass_config("EPContextBinaryGenerator", provider_options={"soc_model": "60"})
    recipe = import_workflow(generator, target=create_system_config("QNNExecutionProvider", device="npu")).recipe
    assert (recipe["passes"], recipe["target"]) == (["compile"], {"provider": "qnn", "options": {"soc_model": "60"}})


TEXT_IO = {"input_names": ["input_ids"], "input_shapes": [[1, 128]], "output_names": ["logits"]}


@pytest.mark.parametrize(
    ("axes", "conversion", "fixed"),
    [
        (None, {}, {"input_ids": [1, 128]}),
        ({"input_ids": {"0": "n"}, "logits": {"0": "n"}}, {}, {"sequence": 128}),
        ({"input_ids": {"0": "n", "1": "length"}}, {}, None),
        ({"input_ids": {"0": "n", "1": "length"}}, {"dynamic": False}, {"input_ids": [1, 128]}),
    ],
)
def test_an_export_fixes_the_axes_that_olive_would(axes, conversion, fixed):
    model = create_checkpoint_config(io_config=TEXT_IO | {"dynamic_axes": axes})
    result = import_workflow(create_pass_config("OnnxConversion", **conversion), input_model=model)
    assert result.recipe["passes"] == [{"fix_shapes": fixed}] * bool(fixed) + [{"opset": {"version": 20}}]
    assert (result.recipe["model"], result.exit_code) == ("hf://org/net", 0)


def test_olives_axis_names_become_those_of_our_export():
    model = create_checkpoint_config(
        io_config=TEXT_IO | {"dynamic_axes": {"input_ids": {"0": "batch_size", "1": "length"}}}
    )
    fixing = create_pass_config("DynamicToFixedShape", dim_param=["batch_size", "length"], dim_value=[1, 64])
    assert import_workflow(fixing, input_model=model).recipe["passes"] == [{"fix_shapes": {"batch": 1, "sequence": 64}}]


def test_an_integer_with_a_point_is_written_without_it():
    assert "{version: 19}" in import_workflow(create_pass_config("OnnxOpVersionConversion", target_opset=19.0)).text


@pytest.mark.parametrize("options", [{}, {"reduce_range": False}, {"reduce_range": True}])
def test_reduce_range_is_written_only_if_the_workflow_sets_it(options):
    int8 = import_workflow(create_pass_config("OnnxDynamicQuantization", **options)).recipe["passes"][-1]["int8"]
    assert int8.get("reduce_range") == options.get("reduce_range")
