from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from support.engine import FAST_LATENCY_SECTION, create_dense_model, create_recipe, create_scaling_pass, save_model
from support.errors import raises_code
from support.models import compute_relative_l2_error, random_normal, run_on_cpu

FEEDS = [{"x": random_normal(seed, 2, 32)} for seed in range(3)]


def test_apply_takes_a_proto_and_arrays_and_prints_and_writes_nothing(capfd):
    source = create_dense_model()
    result = burnish.apply(
        source, ["cleanup", burnish.passes.Fp16(keep_io_types=False)], feeds=FEEDS, latency=FAST_LATENCY_SECTION
    )
    assert result.report.verdict == "passed" and source == create_dense_model()
    assert result.model.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    fp16_output = run_on_cpu(result.model, {"x": FEEDS[0]["x"].astype("float16")})["y"]
    assert compute_relative_l2_error(fp16_output, run_on_cpu(source, FEEDS[0])["y"]) < 0.01
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())
    assert "Passed" in result._repr_html_()


def test_apply_never_returns_a_model_that_failed():
    with pytest.raises(burnish.LimitError, match="relative_error") as caught:
        burnish.apply(
            save_model(create_dense_model()), [create_scaling_pass(2)], feeds=FEEDS, latency=FAST_LATENCY_SECTION
        )
    assert caught.value.report.verdict == "failed"


def test_a_pass_object_of_the_callers_own():
    @dataclass(frozen=True, kw_only=True)
    class Describe(burnish.Pass):
        name = "describe"
        exact = True
        text: str = ""

        def run(self, model, context):
            model.doc_string = self.text
            return burnish.Outcome(model, changed=True, summary="")

    assert burnish.apply(create_dense_model(), [Describe(text="hello")], evaluate=False).model.doc_string == "hello"


def test_run_all_keeps_each_jobs_error():
    batch = burnish.run_all([create_recipe(name="good"), create_recipe(name="bad", model="none.onnx"), {}])
    assert [job.exit_code for job in batch.jobs] == [0, 2, 2] and batch.exit_code == 2
    assert Path(batch.jobs[0].report.output).name == "good" and "none.onnx" in batch.jobs[1].error


def test_run_takes_one_job():
    with raises_code("many_jobs", burnish.RecipeError):
        burnish.run(create_recipe(target=["cpu", "cuda"]))


@pytest.mark.parametrize(("content", "code"), [('{"format_version": 99}', "newer_report"), ("[1", "damaged_report")])
def test_a_report_that_cannot_be_read(content, code):
    Path("report.json").write_text(content)
    with raises_code(code, burnish.DataError):
        burnish.load_report("report.json")


def test_numpy_numbers_serve_as_options():
    passes, limits = [{"fix_shapes": {"batch": np.int64(2)}}], {"relative_error": np.float64(0.01)}
    assert burnish.apply(
        create_dense_model(), passes, feeds=FEEDS, accuracy=limits, latency=FAST_LATENCY_SECTION
    ).report.passed


@pytest.mark.parametrize("function", [burnish.compare, burnish.inspect, burnish.profile])
def test_a_proto_where_a_path_is_needed(function):
    with raises_code("not_a_path", burnish.ModelError):
        function(create_dense_model())


def test_arguments_that_could_be_misread():
    assert len(burnish.run_all("missing.yaml").jobs) == 1
    with pytest.raises(burnish.RecipeError, match="Choose from: speed, size"):
        burnish.optimize("model.onnx", aim="tiny")
