"""Bundles of an encoder and a decoder."""

import json
import shutil
from pathlib import Path

import onnx
import pytest

import burnish
from burnish.engine.tasks.generation_config import read_generation_config
from support.engine import FAST_LATENCY_SECTION, invoke_cli, invoke_cli_json
from support.errors import raises_code
from support.generation import (
    MAX_NEW_TOKENS,
    START_TOKEN,
    create_generation_recipe,
    create_prompts,
    write_decoder_directory,
    write_encoder_decoder_directory,
    write_json,
    write_prompts,
)

OVERRIDES = {"latency": FAST_LATENCY_SECTION, "max_new_tokens": MAX_NEW_TOKENS}
DECODER_FILE, ENCODER_FILE = "onnx/decoder_model_merged.onnx", "onnx/encoder_model.onnx"


def compare_bundles(*models, data=None, **overrides):
    return burnish.compare(*models, data=data or write_prompts(), overrides=OVERRIDES | overrides)


def test_merged_and_separate_decoders_generate_the_same_text():
    models = write_encoder_decoder_directory(), write_encoder_decoder_directory("separate", merged=False)
    report = compare_bundles(*models)
    assert (report.task, report.verdict) == ("encoder_decoder", "passed")
    assert report.result.accuracy.generation.exact_match == 1
    assert list(report.result.components) == ["encoder", "decoder", "decoder_with_past"]


@pytest.mark.parametrize(
    ("options", "file", "location"),
    [({"zeroes_cache_from": 3}, DECODER_FILE, "decode step 3"), ({"encoder_noise": 0.5}, ENCODER_FILE, "the prefill")],
)
def test_one_faulty_component_fails_the_whole_bundle(options, file, location):
    report = compare_bundles(
        write_encoder_decoder_directory(), Path(write_encoder_decoder_directory("faulty", **options), file)
    )
    assert report.verdict == "failed"
    assert any(f"starts at {location}," in reason for reason in report.reasons)
    assert any("word_error_rate" in reason for reason in report.reasons)


def test_word_error_rates_against_fp32_and_against_references():
    models = write_encoder_decoder_directory(), write_encoder_decoder_directory("noisy", noise=0.1)
    source_texts = compare_bundles(models[0], models[0], data=write_prompts(4)).result.accuracy.generation.texts
    references = [text.baseline.upper() + " extra word." for text in source_texts]
    rows = ({"prompt": prompt, "answer": answer} for prompt, answer in zip(create_prompts(4), references, strict=True))
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    data = {"path": "pairs.jsonl", "text": "prompt", "reference": "answer"}
    report = compare_bundles(*models, data=data, **{"accuracy.word_error_rate_increase": 0.01})
    accuracy = report.result.accuracy.generation
    assert accuracy.baseline_reference_word_error_rate == pytest.approx(2 / (MAX_NEW_TOKENS + 2))
    assert accuracy.reference_word_error_rate > accuracy.baseline_reference_word_error_rate
    assert 0 < accuracy.word_error_rate <= 1
    assert [check.metric for check in report.result.accuracy.failed_checks] == ["word_error_rate_increase"]
    assert {text.reference for text in accuracy.texts} <= set(references)


@pytest.mark.parametrize("merged", [True, False])
def test_each_pass_runs_on_its_components_and_is_cached(merged):
    passes = ["cleanup", {"fp16": {"components": ["decoder"]}}]
    limits = {"kl_divergence": 0.01}
    recipe = create_generation_recipe(write_encoder_decoder_directory(merged=merged), passes, accuracy=limits)
    report = burnish.run(recipe)
    assert report.verdict == "passed"
    decoders = ["decoder"] if merged else ["decoder", "decoder_with_past"]
    assert sorted(row.component for row in report.rows if row.name == "fp16") == decoders
    for component in report.components:
        weight_types = {tensor.data_type for tensor in onnx.load(Path("out", component.file)).graph.initializer}
        assert (onnx.TensorProto.FLOAT16 in weight_types) == (component.name in decoders)
        assert component.size_bytes == Path("out", component.file).stat().st_size
    assert report.result.size_bytes == sum(component.size_bytes for component in report.components)
    assert Path("out/config.json").read_bytes() == Path("translator/config.json").read_bytes()

    extended = burnish.run(recipe | {"passes": [*passes, {"fp16": {"components": ["encoder"]}}]})
    assert [row.cached for row in extended.rows] == [True] * len(report.rows) + [False]
    with raises_code("has_run"):
        burnish.compare("translator", "translator", data="prompts.txt", output="out")
    written = compare_bundles("translator", "out").result.accuracy.generation
    assert written.kl_divergence == pytest.approx(extended.result.accuracy.generation.kl_divergence, rel=0.5)


def test_run_all_takes_both_tasks_and_restores_their_files_from_the_cache():
    recipes = [
        create_generation_recipe(model, ["cleanup"], data=write_prompts(2), output=f"out/{model}")
        for model in (write_encoder_decoder_directory(), write_decoder_directory())
    ]
    reports = [job.report for job in burnish.run_all(recipes).jobs]
    assert [(each.task, each.verdict) for each in reports] == [("encoder_decoder", "passed"), ("generation", "passed")]
    files = {path: path.read_bytes() for path in Path("out").rglob("*.*") if "report" not in path.name}
    shutil.rmtree("out")
    for report, job in zip(reports, burnish.run_all(recipes).jobs, strict=True):
        assert all(row.cached for row in job.report.rows)
        assert job.report.result.accuracy.generation.texts == report.result.accuracy.generation.texts
    assert Path("out/translator", ENCODER_FILE) in files
    assert all(path.read_bytes() == content for path, content in files.items() if not path.name.startswith("."))


def test_the_components_share_the_limit_of_a_search():
    passes = [{"int8": {"aim": "size", "keep_if": "always"}}]
    recipe = create_generation_recipe(write_encoder_decoder_directory(), passes, accuracy={"kl_divergence": 0.01})
    report = burnish.run(recipe | {"data": write_prompts(16)})
    assert report.verdict == "passed"
    assert [(row.component, row.status) for row in report.rows[1:]] == [("decoder", "changed"), ("encoder", "changed")]


def test_optimize_inspect_and_profile_take_a_directory():
    directory, options = write_encoder_decoder_directory(), ["--data", write_prompts(4), "--set", "max_new_tokens=4"]
    _, inspection = invoke_cli_json("inspect", directory)
    assert (inspection["task"], list(inspection["components"])) == ("encoder_decoder", ["encoder", "decoder"])
    assert inspection["node_count"] == sum(each["node_count"] for each in inspection["components"].values())
    assert ENCODER_FILE in invoke_cli("inspect", directory).stdout

    _, profile = invoke_cli_json("profile", directory, *options, "--runs", "2", "--output", "profiles")
    assert list(profile["phases"]) == ["encode", "prefill"] and "input_ids [1, 1]" in profile["inputs"]
    assert Path("profiles/encode/profile.json").is_file() and Path("profiles/profile.json").is_file()

    options += ["--set", "accuracy.kl_divergence=1", "--set", "latency.seconds=0", "--aim", "size", "--output", "out"]
    exit_code, report = invoke_cli_json("optimize", directory, *options)
    assert exit_code == 0
    assert all(each["size_bytes"] < 0.6 * each["source_size_bytes"] for each in report["components"])


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (DECODER_FILE, "lacks its decoder"),
        (ENCODER_FILE, "lacks its encoder"),
        ("config.json", "decoder_start_token_id"),
    ],
)
def test_a_missing_file_is_exit_2(file, cause):
    Path(write_encoder_decoder_directory(), file).unlink()
    result = invoke_cli("compare", "translator", "translator", "--data", write_prompts())
    assert result.exit_code == 2 and cause in result.stderr


def test_apply_returns_every_component():
    result = burnish.apply(write_encoder_decoder_directory(), [{"fp16": {"components": ["encoder"]}}], evaluate=False)
    for name in ("encoder", "decoder"):
        weight_types = {tensor.data_type for tensor in result.components[name].graph.initializer}
        assert (onnx.TensorProto.FLOAT16 in weight_types) == (name == "encoder")
    with raises_code("several_components", match="encoder, decoder"):
        _ = result.model


@pytest.mark.parametrize("limit", [{"exact_match": 0.7}, {"word_error_rate": 0.04}])
def test_a_limit_on_text_alone_needs_enough_samples(limit):
    models = write_encoder_decoder_directory(), write_encoder_decoder_directory("noisy", noise=1e-4)

    def get_verdict(prompt_count, limits):
        data = write_prompts(prompt_count)
        return burnish.compare(*models, data=data, accuracy=limits, overrides=OVERRIDES).verdict

    assert get_verdict(4, limit) == "incomplete"
    assert get_verdict(12, limit) == get_verdict(4, limit | {"kl_divergence": 0.01}) == "passed"


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ()),
        ({"forced_bos_token_id": 5}, (5,)),
        ({"forced_decoder_ids": [[1, 9]], "no_timestamps_token_id": 9}, (9,)),
        ({"lang_to_id": {"<|en|>": 5}, "task_to_id": {"transcribe": 7}, "no_timestamps_token_id": 9}, (None, 7, 9)),
        ({"lang_to_id": {"<|en|>": 5}, "task_to_id": {"transcribe": 7}, "language": "en"}, (5, 7)),
    ],
)
def test_the_start_tokens_follow_the_generation_config(settings, expected):
    write_json("generation_config.json", {"decoder_start_token_id": START_TOKEN} | settings)
    config = read_generation_config({"generation_config.json": Path("generation_config.json")})
    assert config.start_token_ids == (START_TOKEN, *expected)


def test_suppressed_tokens_are_never_generated_and_the_language_is_detected():
    directory = write_encoder_decoder_directory()
    languages = {"lang_to_id": {"<|a|>": 5, "<|b|>": 6}, "task_to_id": {"transcribe": 7}}
    write_json("translator/generation_config.json", languages | {"suppress_tokens": list(range(200))})
    report = compare_bundles(directory, directory)
    words = {word for text in report.result.accuracy.generation.texts for word in text.baseline.split()}
    assert report.verdict == "passed" and min(int(word[1:]) for word in words) >= 200
    assert report.result.latency.generation.prompt_tokens == 3


def test_the_placeholders_of_a_merged_decoder_are_no_gap_in_coverage():
    passes, limits = ["cleanup", {"int4": {"bits": 8, "components": ["decoder"]}}], {"kl_divergence": 1}
    recipe = create_generation_recipe(write_encoder_decoder_directory(), passes, data=write_prompts(2), accuracy=limits)
    assert [record.kind for record in burnish.run(recipe).result.coverage] == ["mixed_batch"]
