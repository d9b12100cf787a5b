import json
from pathlib import Path

import onnx
import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import burnish
from burnish import engine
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

SCRIPT = """
raise SystemExit("This must not run.")
prepare = T.Compose([T.Resize(10), T.CenterCrop(8), T.ToTensor(), T.Normalize((0.5, 0.4, 0.3), std=[0.2, 0.2, 0.2])])
"""
IMAGE = {"resize": 10, "crop": 8, "mean": [0.5, 0.4, 0.3], "std": [0.2, 0.2, 0.2]}
PHOTOS = {"name": "photos", "type": "HuggingfaceContainer", "user_script": "photos.py"}


def create_rtx_workflow():
    """The shape of Olive's ResNet recipe."""
    accuracy = {"name": "accuracy_score", "priority": 1, "metric_config": {"task": "multiclass", "num_classes": 5}}
    metrics = [
        {"name": "right", "type": "accuracy", "data_config": "photos", "sub_types": [accuracy]},
        {"name": "quick", "type": "latency", "data_config": "photos", "sub_types": [{"name": "avg"}]},
    ]
    return create_workflow(
        create_pass_config("OnnxConversion", target_opset=13),
        create_pass_config("OnnxFloatToFloat16"),
        create_pass_config("OrtSessionParamsTuning", io_bind=False, data_config="photos"),
        create_pass_config("AddOliveMetadata", graph_name="net"),
        systems={"desk": create_system_config("NvTensorRTRTXExecutionProvider")},
        data_configs=[PHOTOS | {"load_dataset_config": {"data_name": "org/photos", "split": "val"}}],
        evaluators={"judge": {"metrics": metrics}},
        host="desk",
        target="desk",
        evaluator="judge",
        output_dir="models/rtx",
    )


def import_goal(metric, name, kind, value):
    measure = {"name": name, "goal": {"type": kind, "value": value}}
    return import_workflow(evaluator={"metrics": [{"name": "m", "type": metric, "sub_types": [measure]}]})


def test_a_workflow_for_tensorrt_rtx_imports_and_runs_simulated(monkeypatch):
    model = Path("model.onnx").absolute()
    monkeypatch.setattr("burnish.engine.pipeline.job.locate_recipe_model", lambda recipe, progress: (recipe, model))
    io = {"input_names": ["pixel_values"], "input_shapes": [[1, 3, 8, 8]], "output_names": ["logits"]}
    Path("photos.py").write_text(SCRIPT)
    config = create_rtx_workflow() | {
        "input_model": create_checkpoint_config(task="image-classification", io_config=io)
    }

    printed = invoke_cli("import-olive", write_json(config))
    assert printed.exit_code == 0
    assert "org/photos" in printed.stderr
    assert yaml.safe_load(printed.stdout)["data"] == {"image": IMAGE}
    Path("elsewhere").mkdir()
    Path("elsewhere/recipe.yaml").write_text(printed.stdout, encoding="utf-8")

    assert invoke_cli("run", "elsewhere/recipe.yaml", "--simulate").exit_code == 0
    assert burnish.load_report("models/rtx").target.name == "tensorrt-rtx"
    written = onnx.load("models/rtx/model.onnx")
    pixels = written.graph.input[0].type.tensor_type
    assert (pixels.elem_type, [dim.dim_value for dim in pixels.shape.dim]) == (onnx.TensorProto.FLOAT16, [1, 3, 8, 8])
    assert written.opset_import[0].version == 13


def test_paths_are_olives_wherever_the_workflow_and_the_recipe_lie():
    config = write_json(create_workflow(output_dir="results"), "configs/workflow.json")
    assert invoke_cli("import-olive", config, "--output", "recipes/new.yaml").stdout == ""
    assert yaml.safe_load(Path("recipes/new.yaml").read_text())["model"] == "../model.onnx"
    (recipe,) = engine.read_recipes("recipes/new.yaml")
    assert (Path(recipe.model), recipe.output) == (Path.cwd() / "model.onnx", Path.cwd() / "results")


def test_a_model_that_is_only_beside_the_workflow_is_taken_from_there_with_a_note():
    config = write_json(create_workflow(output_dir="results"), "project/workflow.json")
    Path("model.onnx").rename("project/model.onnx")
    result = burnish.import_olive(config, folder=".")
    assert (result.recipe["model"], result.recipe["output"]) == ("project/model.onnx", "project/results")
    assert get_omitted_names(result, changes_model=False) == ["input_model.model_path"]


def test_an_existing_file_is_never_replaced():
    Path("mine.yaml").write_text("mine")
    result = invoke_cli("import-olive", write_json(create_workflow()), "--output", "mine.yaml")
    assert (result.exit_code, Path("mine.yaml").read_text()) == (2, "mine")


def test_the_recipe_is_printed_even_when_the_model_would_differ():
    result = invoke_cli(
        "import-olive",
        write_json(create_workflow(create_pass_config("SliceGPT"), create_pass_config("OnnxPeepholeOptimizer"))),
    )
    assert (result.exit_code, yaml.safe_load(result.stdout)["passes"]) == (2, ["cleanup"])
    assert "SliceGPT" in result.stdout
    assert "SliceGPT" in result.stderr


def test_a_name_cannot_break_out_of_its_comment():
    result = import_workflow(**{"a\nsimulate: true\u2028\x1b[2J": 1})
    assert yaml.safe_load(result.text) == result.recipe


@pytest.mark.parametrize(
    "model",
    [
        {"type": "onnxmodel", "config": {"model_path": "model.onnx"}},
        {"type": "ONNXModel", "model_path": "."},
        {"type": "ONNXModel", "model_path": ".", "onnx_file_name": "model.onnx"},
        {"type": "ONNXModel", "model_path": {"type": "file", "config": {"path": "model.onnx"}}},
    ],
)
def test_each_way_to_name_an_onnx_file(model):
    result = import_workflow(input_model=model)
    assert (result.recipe["model"], result.omissions) == ("model.onnx", ())


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ({"type": "PyTorchModel", "model_script": "net.py"}, "input_model"),
        (create_checkpoint_config(model_path="checkpoints/a/b"), "input_model"),
        (create_checkpoint_config(load_kwargs={"num_labels": 3}), "input_model.load_kwargs.num_labels"),
        (create_checkpoint_config(io_config={"input_names": ["image"]}), "input_model.io_config.input_names"),
    ],
)
def test_a_model_that_burnish_would_export_differently_is_flagged(model, name):
    assert get_omitted_names(import_workflow(input_model=model), changes_model=True) == [name]


def test_engine_keys_may_be_nested_and_settings_reach_the_target():
    settings = {"provider_options": [{"device_id": 1}], "session_options": {"graph_optimization_level": 1}}
    model = {"type": "ONNXModel", "model_path": "model.onnx", "inference_settings": settings}
    desk = {"type": "LocalSystem", "config": {"accelerators": [{"execution_providers": ["DmlExecutionProvider"]}]}}
    result = import_workflow(
        input_model=model, systems={"desk": desk}, engine={"target": "desk", "output_dir": "there"}
    )
    assert result.recipe["target"] == {
        "provider": "directml",
        "options": {"device_id": 1},
        "session": {"graph_optimization_level": 1},
    }
    assert (result.recipe["output"], result.omissions) == ("there", ())


def test_the_accelerators_device_chooses_the_providers():
    target = import_workflow(target=create_system_config("OpenVINOExecutionProvider", device="npu")).recipe["target"]
    assert target == {"provider": "openvino", "options": {"device_type": "NPU"}}


def test_a_provider_that_burnish_lacks_is_flagged():
    result = import_workflow(target=create_system_config("VitisAIExecutionProvider"))
    assert get_omitted_names(result, changes_model=True) == [
        "target.accelerators.execution_providers.VitisAIExecutionProvider"
    ]


@pytest.mark.parametrize(
    ("goal", "limits"),
    [
        (("accuracy", "accuracy_score", "max-degradation", 0.01), {"accuracy": {"top1_drop": 0.01}}),
        (("accuracy", "accuracy_score", "min-improvement", 0), {"accuracy": {"top1_drop": 0}}),
        (("latency", "avg", "threshold", 12), {"latency": {"max_ms": 12}}),
        (("latency", "avg", "percent-min-improvement", 20), {"latency": {"min_speedup": 1.25}}),
        (("latency", "p50", "percent-max-degradation", 25), {"latency": {"min_speedup": 0.8}}),
        (("throughput", "avg", "percent-min-improvement", 20), {"latency": {"min_speedup": 1.2}}),
    ],
)
def test_a_goal_becomes_a_limit(goal, limits):
    result = import_goal(*goal)
    assert (result.recipe, result.omissions) == (import_workflow().recipe | limits, ())


@pytest.mark.parametrize(
    "goal",
    [
        ("accuracy", "accuracy_score", "threshold", 0.8),
        ("accuracy", "accuracy_score", "min-improvement", 0.1),
        ("accuracy", "f1_score", "max-degradation", 0.1),
        ("latency", "p99", "threshold", 5),
        ("latency", "avg", "min-improvement", 5),
        ("latency", "avg", "percent-min-improvement", 100),
        ("size_on_disk", "bytes", "threshold", 5),
        ("custom", "mine", "threshold", 5),
    ],
)
def test_a_goal_with_no_match_is_listed(goal):
    result = import_goal(*goal)
    assert (result.recipe, len(result.omissions)) == (import_workflow().recipe, 1)


def test_a_goal_in_percent_says_that_its_limit_is_looser():
    result = import_goal("accuracy", "accuracy_score", "percent-max-degradation", 2)
    assert result.recipe["accuracy"] == {"top1_drop": 0.02}
    assert "looser" in result.omissions[0].reason


def test_dummy_data_gives_the_shapes_of_generated_inputs():
    loading = {"params": {"input_names": ["pixel_values"], "input_shapes": [[2, 3, 8, 8]], "max_samples": 4}}
    result = import_workflow(data_configs=[{"name": "d", "type": "DummyDataContainer", "load_dataset_config": loading}])
    assert result.omissions == ()
    assert "[2, 3, 8, 8]" in burnish.run(result.recipe, overrides={"latency.seconds": 0}).data.description


def test_a_local_image_directory_is_imported_with_its_preprocessing():
    Path("photos.py").write_text(SCRIPT)
    Path("photos/val").mkdir(parents=True)
    loading = {"data_name": "imagefolder", "data_dir": "photos", "split": "val"}
    config = PHOTOS | {"load_dataset_config": loading, "dataloader_config": {"batch_size": 4}}
    result = import_workflow(create_pass_config("OnnxStaticQuantization", data_config="photos"), data_configs=[config])
    assert (result.recipe["data"], result.omissions) == ({"image": IMAGE, "path": "photos/val", "batch_size": 4}, ())


@pytest.mark.parametrize(
    "change",
    [("T.ToTensor()", "T.Grayscale(), T.ToTensor()"), ("(10)", "(side)"), ("(10)", "(10, 3)"), ("prepare =", "def")],
)
def test_preprocessing_that_cannot_be_read_exactly_is_not_guessed(change):
    Path("photos.py").write_text(SCRIPT.replace(*change))
    assert "data" not in import_workflow(data_configs=[PHOTOS]).recipe


def test_data_that_is_lost_changes_the_model_only_if_it_calibrates():
    configs = [PHOTOS, PHOTOS | {"name": "other"}]
    result = import_workflow(create_pass_config("OnnxStaticQuantization", data_config="other"), data_configs=configs)
    assert get_omitted_names(result, changes_model=True) == ["data_configs.other"]
    assert get_omitted_names(result, changes_model=False) == ["data_configs.photos"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tabs.JSON", json.dumps(create_rtx_workflow(), indent="\t").replace("\n", "\r\n").encode("utf-8-sig")),
        ("wide.json", json.dumps(create_rtx_workflow()).encode("utf-16")),
        ("plain.yml", yaml.safe_dump(create_rtx_workflow(), sort_keys=False).encode()),
    ],
    ids=["tabs", "utf-16", "yaml"],
)
def test_files_as_users_save_them(name, content):
    Path(name).write_bytes(content)
    assert burnish.import_olive(name) == burnish.import_olive(create_rtx_workflow())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"input_model": {},}', "not valid JSON.*line 1"),
        ("a.json", '{"input_model": 1, "input_model": 2}', "duplicate key"),
        ("a.json", "[" * 100_000, "nested more than"),
        ("a.json", " " * 300_000, "over 256 kB"),
        ("a.yaml", "model: a.onnx\npasses: []", "not an Olive workflow"),
        ("a.yaml", "input_model:\n  type: ONNXModel", "a.yaml:1: input_model: the key 'model_path' is missing"),
        ("a.json", json.dumps(create_workflow(target="desk")), "'desk', which is not under `systems`"),
        (
            "a.json",
            json.dumps(create_workflow(create_pass_config("OnnxConversion", target_opset="new"))),
            "target_opset: should be an integer",
        ),
        (
            "a.json",
            json.dumps(create_workflow(create_pass_config("DynamicToFixedShape", dim_param=["n"]))),
            "of one length",
        ),
    ],
    ids=range(9),
)
def test_a_bad_file_gets_a_message(name, content, message):
    Path(name).write_text(content)
    with pytest.raises(burnish.RecipeError, match=message):
        burnish.import_olive(name)


def iter_key_paths(value):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield value, key
            yield from iter_key_paths(inner)


def test_an_unknown_key_is_listed_wherever_it_stands():
    for number in range(len(list(iter_key_paths(create_rtx_workflow())))):
        config = create_rtx_workflow()
        holder, key = list(iter_key_paths(config))[number]
        if isinstance(holder[key], dict) and key != "passes":
            before = get_omitted_names(burnish.import_olive(config))
            holder[key]["novel"] = 1
            added = set(get_omitted_names(burnish.import_olive(config))) - set(before)
            within_an_omission = holder[key].keys() & {"num_classes", "graph_name", "user_script", "data_name"}
            assert within_an_omission or [name.rpartition(".")[2] for name in added] == ["novel"]


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data(), st.sampled_from([None, True, -1, 0.5, float("nan"), "", "x", "\0", [], [[]], [None], {}, {"a": {}}]))
def test_any_wrong_value_gives_a_valid_recipe_or_a_message(data, value):
    config = create_rtx_workflow()
    spots = list(iter_key_paths(config))
    holder, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    holder[key] = value
    try:
        result = burnish.import_olive(config)
    except burnish.RecipeError as error:
        assert str(error).startswith("workflow")
    else:
        assert len(engine.read_recipes(yaml.safe_load(result.text))) == 1


@pytest.mark.parametrize("keys", [{}, {"target": create_system_config("QNNExecutionProvider", device="npu")}])
@pytest.mark.parametrize("providers", [("QNN", "CPU"), ("CPU", "QNN")])
def test_a_metric_on_the_cpu_does_not_replace_the_target(keys, providers):
    metrics = [
        {"type": "latency", "inference_settings": {"onnx": {"execution_provider": f"{name}ExecutionProvider"}}}
        for name in providers
    ]
    assert import_workflow(evaluator={"metrics": metrics}, **keys).recipe["target"] == "qnn"


def test_a_transform_without_normalize_states_the_range_0_to_1():
    Path("script.py").write_text("transform = Compose([Resize([8, 8]), ToTensor()])")
    result = import_workflow(
        create_pass_config("OnnxFloatToFloat16"), data_configs=[{"name": "images", "user_script": "script.py"}]
    )
    assert result.recipe["data"]["image"] == {"size": [8, 8], "fit": "stretch", "mean": 0, "std": 1}
    assert not result.notes


def test_a_lossy_workflow_without_an_input_scale_gets_a_note():
    assert "data.generate" in import_workflow(create_pass_config("OnnxFloatToFloat16")).text
    assert not import_workflow(create_pass_config("OnnxPeepholeOptimizer")).notes
