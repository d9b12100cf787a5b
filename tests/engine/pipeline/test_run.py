"""The engine's promises, through whole runs on ONNX Runtime."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import burnish
from burnish.engine.models import bundle
from burnish.engine.support import temporary_directory
from support.engine import (
    FAST_LATENCY_SECTION,
    create_dense_model,
    create_overflowing_model,
    create_scaling_pass,
    invoke_cli,
    invoke_cli_json,
    read_directory_contents,
    run_recipe,
    save_arrays,
    save_model,
    write_recipe,
)
from support.errors import raises_code
from support.models import compute_relative_l2_error, parse_model, random_normal


def test_the_quickstart_passes_and_writes_its_directory():
    result = invoke_cli("run", "quickstart", "--set", "latency.seconds=0")
    assert result.exit_code == 0 and "Passed." in result.stdout and "360 labelled samples" in result.stderr
    report = burnish.load_report("out/quickstart")
    assert (
        {"model.onnx", "report.json", "report.html", "recipe.yaml"}
        <= set(report.files)
        <= set(read_directory_contents(report.output))
    )
    assert (
        report.result.size_bytes == Path("out/quickstart/model.onnx").stat().st_size < 0.55 * report.source.size_bytes
    )
    assert report.result.accuracy.witness.method == "simulated" and report.result.accuracy.labels.top1 > 0.97
    onnx.checker.check_model("out/quickstart/model.onnx", full_check=True)


def test_each_changing_pass_is_measured_and_the_others_are_not():
    report = run_recipe(passes=["cleanup", "cleanup", "fp16"])
    assert [row.status for row in report.rows] == ["measured", "changed", "unchanged", "changed"]
    assert [bool(row.accuracy and row.latency) for row in report.rows] == [True, True, False, True]
    assert report.rows[1].exactness.passed and report.verdict == "passed"
    assert report.source.latency.host.timing == report.result.latency.host.baseline
    assert burnish.load_report(report.output) == report


def test_the_written_recipe_repeats_the_run_and_the_model_records_its_origin():
    run_recipe(passes=["cleanup", {"fp16": {"keep_io_types": False}}])
    first = Path("out/model.onnx").read_bytes()
    assert invoke_cli("run", "out/recipe.yaml", "--no-cache").exit_code == 0
    assert Path("out/model.onnx").read_bytes() == first
    metadata = {entry.key: entry.value for entry in onnx.load("out/model.onnx").metadata_props}
    assert metadata["burnish.source"] == "model.onnx"
    assert json.loads(metadata["burnish.passes"])[1]["fp16"]["keep_io_types"] is False


def test_an_overflow_that_the_cpu_hides_fails_and_names_its_node():
    run_recipe()
    good = read_directory_contents("out")
    options = {
        "model": str(save_model(create_overflowing_model(), "bad.onnx")),
        "data": str(save_arrays("big.npz", x=np.full((2, 4), 300, "f"))),
    }
    result = invoke_cli("run", write_recipe(passes=["onnxconverter_fp16", "cleanup"], **options))
    assert result.exit_code == 1 and "overflows to inf or NaN is 'square'" in result.stdout
    assert {
        name: content for name, content in read_directory_contents("out").items() if not name.startswith("rejected")
    } == good
    assert burnish.load_report("out/rejected").rows[-1].status == "not_run"
    assert [file.name for file in Path("out/rejected").glob("*.onnx")] == ["rejected.onnx"]
    run_recipe()
    assert not Path("out/rejected").exists()


@pytest.mark.parametrize(("factor", "verdict"), [(1.009, "passed"), (1.011, "failed")])
def test_a_lossy_pass_is_held_to_the_limit(factor, verdict):
    report = run_recipe(passes=[create_scaling_pass(factor)])
    assert report.verdict == verdict
    assert report.result.accuracy.relative_error.worst == pytest.approx(factor - 1, rel=1e-3)


def test_an_exact_pass_is_held_to_its_own_input():
    report = run_recipe(passes=[create_scaling_pass(1.0001, exact=True)])
    assert report.exit_code == 1 and not report.rows[-1].exactness.passed
    assert run_recipe(passes=[create_scaling_pass(1.005), "cleanup"]).verdict == "passed"


def chaotic():
    text = """g (float[batch,32] x) => (float[batch,10] y) {
        h = MatMul(x, v)
        scaled = Mul(h, third)
        wild = Mul(scaled, huge)
        y = Sin(wild)
    }"""
    return str(
        save_model(
            parse_model(text, v=random_normal(1, 32, 10), third=np.float32(1 / 3), huge=np.float32(1e6)), "chaotic.onnx"
        )
    )


@pytest.mark.parametrize(("factor", "verdict"), [(1 + 2e-7, "passed"), (1.01, "failed")])
def test_above_the_noise_floor_the_rewritten_tensors_decide(factor, verdict):
    report = run_recipe(model=chaotic(), passes=[create_scaling_pass(factor, exact=True)])
    assert report.verdict == verdict
    if verdict == "passed":
        assert report.result.exactness.rewritten_error < 1e-6 and "noise floor" in report.result.notes[0]


def test_a_stated_limit_below_the_noise_floor_is_incomplete():
    report = run_recipe(
        model=chaotic(), passes=[create_scaling_pass(1 + 2e-7, exact=True)], accuracy={"relative_error": 0.001}
    )
    assert (report.verdict, report.exit_code) == ("incomplete", 1)


def test_random_operators_are_pinned_while_compared_and_random_when_written():
    text = """g (float[batch,32] x) => (float[batch,32] y) {
        h = MatMul(x, w)
        noise = RandomNormalLike(h)
        y = Add(h, noise)
    }"""
    report = run_recipe(
        model=str(save_model(parse_model(text, w=random_normal(1, 32, 32, scale=0.2)), "noisy.onnx")), passes=["fp16"]
    )
    assert report.verdict == "passed" and 0 < report.result.accuracy.relative_error.worst < 0.002
    written = onnx.load("out/model.onnx")
    assert "RandomNormalLike" in [node.op_type for node in written.graph.node] and len(written.graph.input) == 1


def test_the_reference_is_true_fp32_and_the_first_row_shows_what_the_target_loses():
    text = """g (float[batch,256] x) => (float[batch,64] y) {
        w = DequantizeLinear <axis = 0, block_size = 32> (packed, scales)
        y = MatMul(x, w)
    }"""
    packed = np.clip(random_normal(1, 256, 64, scale=40), -127, 127).astype(np.int8)
    proto = parse_model(text, opset=21, ir_version=10, packed=packed, scales=np.full((8, 64), 0.01, "f"))
    x = random_normal(0, 3, 256)
    run_recipe(
        model=str(save_model(proto, "q.onnx")), data=str(save_arrays("q.npz", x=x)), passes=[], save_outputs=True
    )
    expected = onnx.numpy_helper.to_array(onnx.load_tensor("out/test_case/test_data_set_0/output_0.pb"))
    assert compute_relative_l2_error(expected, x[:1] @ (packed * 0.01)) < 1e-5


PASS_HEAD = (
    "import burnish\nclass Bad(burnish.Pass):\n    name, exact = 'bad', True\n    def run(self, model, context):\n"
)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("model.graph.outputs[0].name = 'z'", "outputs changed from ['y'] to ['z']"),
        ("model.graph.inputs[0].shape = type(model.graph.inputs[0].shape)([1, 32])", "changed shape"),
        ("model.graph[2].op_type = 'Not'", "invalid model"),
    ],
)
def test_a_pass_that_breaks_the_model_or_its_interface_fails(body, words):
    Path("bad.py").write_text(f"{PASS_HEAD}        {body}\n        return burnish.Outcome(model, True, '')\n")
    report = run_recipe(passes=["bad.py:Bad"])
    assert report.verdict == "failed" and words in report.reasons[0]


def test_a_users_pass_gets_the_same_checks_and_its_errors_a_line():
    with pytest.raises(burnish.RecipeError, match="Did you mean 'factor'"):
        run_recipe(passes=[create_scaling_pass(1, factr=2)])
    Path("bad.py").write_text(f"{PASS_HEAD}        return 1 / 0\n")
    with pytest.raises(burnish.PassError, match="line 5: ZeroDivisionError"):
        run_recipe(passes=["bad.py:Bad"])


def test_a_pass_from_an_entry_point(tmp_path, monkeypatch):
    create_scaling_pass(1)
    Path("plugin-1.dist-info").mkdir()
    Path("plugin-1.dist-info/METADATA").write_text("Name: plugin\nVersion: 1\n")
    Path("plugin-1.dist-info/entry_points.txt").write_text("[burnish.passes]\nscale = scale:Scale\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_recipe(passes=[{"scale": {"factor": 1.5}}]).verdict == "failed"
    assert "Multiply the weight v." in invoke_cli("list").stdout


def test_keep_if_faster_undoes_a_pass_that_adds_work():
    Path("slow.py").write_text(f"""import onnx_ir as ir, numpy as np\n{PASS_HEAD}
        first = model.graph[0]
        value, one = first.inputs[0], ir.val('one', const_value=ir.tensor(np.eye(32, dtype='f')))
        model.graph.register_initializer(one)
        for _ in range(300):
            model.graph.insert_before(first, node := ir.node('MatMul', [value, one]))
            value = node.outputs[0]
        first.replace_input_with(0, value)
        return burnish.Outcome(model, True, '')\n""")
    step = {"slow.py:Bad": {"keep_if": "faster"}}
    assert run_recipe(passes=[step]).rows[1].status == "undone"
    assert len(onnx.load("out/model.onnx").graph.node) == 4
    kept = run_recipe(passes=[step], simulate=True).rows[1]
    assert kept.status == "changed" and "keep_if" in kept.notes[0]
    assert (
        "latency.min_speedup is 1.5"
        in run_recipe(passes=["slow.py:Bad"], latency=FAST_LATENCY_SECTION | {"min_speedup": 1.5}).reasons[0]
    )


def test_maps_sequences_and_strings_go_through_a_run():
    proto = create_dense_model()
    make = onnx.helper
    proto.opset_import.append(make.make_opsetid("ai.onnx.ml", 2))
    proto.graph.node.extend([
        make.make_node("ZipMap", ["y"], ["maps"], domain="ai.onnx.ml", classlabels_int64s=range(10)),
        make.make_node("SequenceConstruct", ["y", "x"], ["both"]),
        make.make_node("ArgMax", ["y"], ["best"], axis=1),
        make.make_node("Cast", ["best"], ["word"], to=onnx.TensorProto.STRING),
    ])  # fmt: skip
    floats = make.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    by_class = make.make_map_type_proto(onnx.TensorProto.INT64, floats)
    proto.graph.output.extend([
        make.make_value_info("maps", make.make_sequence_type_proto(by_class)),
        make.make_value_info("both", make.make_sequence_type_proto(floats)),
        make.make_tensor_value_info("word", onnx.TensorProto.STRING, ["batch", 1]),
    ])  # fmt: skip
    report = run_recipe(model=str(save_model(proto, "ml.onnx")), passes=[{"opset": 18}, "cleanup", "fp16"])
    assert report.verdict == "passed" and len(report.result.accuracy.checks) == 4
    assert onnx.load("out/model.onnx").graph.output == proto.graph.output
    assert burnish.apply(proto, ["cleanup"], evaluate=False).model.graph.output == proto.graph.output


def test_generated_inputs_are_said_to_be_so():
    assert run_recipe(data=None, passes=["fp16"]).verdict == "incomplete"
    report = run_recipe(data={"generate": {"x": {"range": [-3, 3]}}}, passes=["fp16"])
    assert report.verdict == "passed_on_generated_inputs" and report.data.generated
    assert run_recipe(data=None).verdict == "passed"


def test_fix_shapes_decides_the_batches():
    report = run_recipe(passes=["cleanup", {"fix_shapes": {"batch": 4}}])
    assert (
        report.verdict == "passed" and report.result.accuracy.samples == 6 and "[4, 32]" in report.result.latency.inputs
    )


def test_no_eval_is_unverified_and_refuses_limits():
    code, report = invoke_cli_json("run", write_recipe(passes=["fp16"]), "--no-eval")
    assert (code, report["verdict"], report["data"]) == (0, "unverified", None)
    result = invoke_cli("run", "recipe.yaml", "--no-eval", "--set", "accuracy.cosine=0.9")
    assert result.exit_code == 2 and "accuracy.cosine" in result.stderr
    assert invoke_cli("run", "quickstart", "--no-eval").exit_code == 0


ABSENT = "directml" if sys.platform != "win32" else "coreml"


def test_an_absent_target_exits_3_unless_simulated():
    result = invoke_cli("run", write_recipe(passes=["fp16"], target=ABSENT))
    assert result.exit_code == 3 and "--simulate" in result.stderr and not Path("out").exists()
    result = invoke_cli("run", "recipe.yaml", "--simulate")
    assert result.exit_code == 0 and "not measured" in result.stdout
    code, report = invoke_cli_json("run", "recipe.yaml", "--simulate", "--set", "latency.min_speedup=1.1")
    assert (code, report["verdict"], report["target"]["device"]) == (1, "incomplete", None)


@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (lambda: Path("model.onnx").unlink(), "no model at"),
        (lambda: os.truncate("model.onnx", 3000), "truncated"),
        (lambda: Path("data.npz").unlink(), "data.npz"),
        (lambda: save_arrays(x=random_normal(0, 6, 31)), "31"),
        (lambda: save_arrays(x=random_normal(0, 60, 32), labels=np.arange(60) % 10), "near chance"),
        (lambda: save_arrays(x=np.full((2, 32), np.nan, "f")), "NaN"),
        (
            lambda: save_model(
                parse_model("g (float[batch,32] x) => (float[batch,32] y) { y = no.Such(x) }", domains=["no"])
            ),
            "cannot load",
        ),
    ],
)
def test_bad_input_exits_2_with_the_cause_and_leaves_the_earlier_output(prepare, words):
    assert invoke_cli("run", write_recipe()).exit_code == 0
    good = read_directory_contents("out")
    prepare()
    result = invoke_cli("run", "recipe.yaml")
    assert result.exit_code == 2 and words in result.stderr
    assert read_directory_contents("out") == good


def test_generated_inputs_that_give_only_zeros_prove_nothing():
    with pytest.raises(burnish.DataError, match="prove nothing"):
        run_recipe(
            model=str(save_model(parse_model("g (float[2] x) => (float[2] y) { y = Sub(x, x) }"), "zero.onnx")),
            data=None,
        )


def test_a_runtimes_complaint_is_given_without_its_internals():
    with raises_code("no_baseline", burnish.ModelError) as caught:
        run_recipe(
            model=str(
                save_model(
                    parse_model("g (float[batch,32] x) => (float[batch,32] y) { y = Relu(x) }", opset=99), "new.onnx"
                )
            )
        )
    assert "Opset 99" in str(caught.value) and "::" not in str(caught.value) and ".onnx failed" not in str(caught.value)


def test_a_failed_write_keeps_the_rejected_result_too(monkeypatch):
    run_recipe(passes=[create_scaling_pass(2)])
    earlier = read_directory_contents("out")
    monkeypatch.setattr(bundle, "write_model", lambda model, path: Path("no/such/directory").touch())
    with pytest.raises(burnish.OutputError):
        run_recipe()
    assert read_directory_contents("out") == earlier


def test_a_pattern_does_not_take_its_own_results_for_models():
    save_model(create_dense_model(), "a.onnx")
    write_recipe(model="**/*.onnx", data=None)
    for _ in range(2):
        (job,) = burnish.run_all("recipe.yaml").jobs
        assert Path(job.report.output).name == "a"


def test_the_directory_of_a_killed_job_is_removed_by_the_next(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(temporary_directory, "_LOCK_GRACE_SECONDS", -1)
    with temporary_directory.create_temporary_directory() as running:
        abandoned = Path(shutil.copytree(running, f"{running}-killed"))
        with temporary_directory.create_temporary_directory():
            assert running.exists() and not abandoned.exists()


def test_an_output_directory_that_holds_the_source():
    before = save_model(create_dense_model()).read_bytes()
    with pytest.raises(burnish.OutputError, match="input of this run"):
        run_recipe(output=".")
    assert Path("model.onnx").read_bytes() == before
    Path("model.onnx").rename("my модель 1.onnx")
    assert run_recipe(model="my модель 1.onnx", output=".").passed


def test_one_failure_does_not_stop_the_other_jobs():
    recipes = [write_recipe("a.yaml", passes=[create_scaling_pass(2)]), "missing.yaml", write_recipe("b.yaml")]
    code, batch = invoke_cli_json("run", *recipes, "--output", "all")
    assert (code, [job["exit_code"] for job in batch["jobs"]]) == (2, [1, 2, 0])
    assert Path("all/a/rejected/rejected.onnx").exists() and Path("all/b/model.onnx").exists()
    result = invoke_cli("run", "b.yaml", "--target", f"cpu,{ABSENT}")
    assert result.exit_code == 3 and Path("out/cpu/model.onnx").exists() and "Verdict" in result.stdout


def test_names_reach_the_terminal_as_text():
    proto = create_overflowing_model()
    proto.graph.node[0].name = "[red]a\x1b[2Jb"
    options = {
        "model": str(save_model(proto, "bad.onnx")),
        "data": str(save_arrays("big.npz", x=np.full((1, 4), 300, "f"))),
    }
    shown = invoke_cli("run", write_recipe(passes=["onnxconverter_fp16"], **options)).stdout
    assert "[red]a\\x1b[2Jb" in shown and "\x1b" not in shown


def test_light_commands_and_a_cached_run_import_no_onnx():
    assert invoke_cli("run", write_recipe()).exit_code == 0
    script = """
import os, sys
from burnish.cli import burnish
for arguments in (["--help"], ["list"], ["schema"], ["run", "nothing"], ["run", "recipe.yaml"]):
    try: burnish(arguments)
    except SystemExit: pass
print(sorted({"numpy", "onnx", "onnxruntime"} & set(sys.modules)), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"}
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment).stdout
    assert "(cached)" in shown and shown.endswith("[] 1\n")


def test_a_simulation_does_not_pass_a_kernel_that_is_known_to_be_wrong():
    text = "g (float[1,2,T] x) => (float[1,2,U] y) { [up] y = ConvTranspose <strides = [2]> (x, w) }"
    options = {"model": str(save_model(parse_model(text, w=random_normal(0, 2, 2, 4)), "up.onnx")), "target": "webgpu"}
    options["data"] = {"generate": {"x": {"range": [-1, 1]}}}
    with pytest.raises(burnish.TargetError, match=r"'up'.*beyond 2048"):
        run_recipe(passes=["onnxconverter_fp16"], simulate=True, **options)
    assert run_recipe(passes=["onnxconverter_fp16", "conv_transpose"], simulate=True, **options).passed
