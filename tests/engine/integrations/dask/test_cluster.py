"""Jobs on a real scheduler and two workers."""

import contextlib
import json
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import burnish
from burnish import engine
from burnish.engine.integrations.dask import chunks, connection, dispatch
from burnish.engine.runtime.availability import require_target
from burnish.engine.targets.registry import TARGETS
from support.cluster import LocalCluster, wait_until
from support.engine import (
    create_dense_model,
    create_recipe,
    create_scaling_pass,
    invoke_cli,
    read_directory_contents,
    save_arrays,
    write_recipe,
)
from support.generation import create_generation_recipe, write_encoder_decoder_directory, write_prompts

pytest.importorskip("distributed", reason="needs the cluster extra")
psutil = pytest.importorskip("psutil")

STALLING_PASS = '''
import os
import time
from dataclasses import dataclass
from pathlib import Path

import burnish


@dataclass(frozen=True, kw_only=True)
class Stall(burnish.Pass):
    """On one worker, say that it has begun, and never end."""

    name = "stall"
    exact = True
    worker: str
    signal: str

    def run(self, model, context):
        if os.environ.get("WORKER_NAME") == self.worker:
            Path(self.signal).write_text(str(os.getpid()))
            time.sleep(600)
        return burnish.Outcome(model, changed=False, summary="")
'''


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(LocalCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        cluster.add_workers(first="cpu", second="webgpu")
        yield cluster


@pytest.fixture
def disposable_cluster(tmp_path_factory):
    """A cluster with no workers yet, for one test to break."""
    with contextlib.closing(LocalCluster(tmp_path_factory.mktemp("cluster"))) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(dispatch, "WORKER_TIMEOUT_SECONDS", 0)


def run_remotely(cluster, *recipes):
    return burnish.run_all(recipes, scheduler=cluster.address).jobs


def create_blocking_pass(worker):
    Path("stall.py").write_text(STALLING_PASS)
    return {"stall.py:Stall": {"worker": worker, "signal": str(Path("begun").absolute())}}


def wait_for_blocked_process():
    return psutil.Process(int(wait_until(lambda: Path("begun").exists() and Path("begun").read_text())))


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_test_cluster_listens_only_on_loopback(cluster):
    sockets = [s for process in cluster.processes.values() for s in psutil.Process(process.pid).net_connections()]
    assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}


def test_every_input_is_uploaded_and_the_output_is_that_of_a_local_run(cluster, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 4000)
    Path("project/models").mkdir(parents=True)
    onnx.save(create_dense_model(), "project/models/net.onnx", save_as_external_data=True, location="net.weights")
    Path("project/feeds").mkdir()
    save_arrays("project/feeds/données.npz")
    Path("project/distance.py").write_text("def largest(a, b):\n    return float(abs(a - b).max())\n")
    Path("project/metric.py").write_text("from distance import largest\n")
    job = create_recipe(
        model="project/models/net.onnx",
        data="project/feeds",
        passes=["cleanup", create_scaling_pass(1.001)],
        accuracy={"custom": {"function": "project/metric.py:largest", "max": 1}},
        save_outputs=True,
    )
    local = burnish.run(job)
    expected = read_directory_contents("out")
    shutil.rmtree("out")

    (result,) = run_remotely(cluster, job)

    assert (result.error, result.report.verdict) == (None, "passed")
    assert result.report.environment["worker"].startswith("first (tcp://127.0.0.1:")
    assert (result.report.model, result.report.output, result.report.files) == (local.model, local.output, local.files)
    assert burnish.load_report("out") == result.report
    written = read_directory_contents("out")
    assert written.keys() == expected.keys()
    for name in ("model.onnx", "recipe.yaml"):
        assert written[name] == expected[name]
    assert not [name for name, content in written.items() if bytes(cluster.directory) in content]
    assert not list(cluster.directory.glob("first/**/burnish-*"))

    (again,) = run_remotely(cluster, job)
    assert all(row.cached for row in again.report.rows)


def test_a_failed_job_goes_under_rejected_and_errors_name_the_users_files(cluster):
    Path("broken.npz").write_bytes(b"not arrays")
    Path("taken").mkdir()
    Path("taken/model.onnx").write_text("mine")

    failed, broken, refused = run_remotely(
        cluster,
        create_recipe(passes=[create_scaling_pass(2)]),
        create_recipe(data="broken.npz", output="other"),
        create_recipe(output="taken"),
    )

    assert (failed.exit_code, failed.report.verdict) == (1, "failed")
    assert [path.name for path in Path("out").iterdir()] == ["rejected"]
    onnx.checker.check_model("out/rejected/rejected.onnx")
    assert broken.exit_code == 2
    assert str(Path("broken.npz").absolute()) in broken.error
    assert "worker first" in broken.error
    assert "would be replaced" in refused.error
    assert "worker" not in refused.error


def test_a_target_that_no_worker_has_is_an_error_with_each_workers_reason(cluster):
    result = invoke_cli("run", write_recipe(target="directml"), "--scheduler", cluster.address)
    assert result.exit_code == 3
    assert "No worker can run this job for the target directml" in result.stderr
    assert "It offers only cpu" in result.stderr
    assert "It offers only webgpu" in result.stderr


def test_a_worker_with_another_version_is_skipped(cluster):
    metadata = cluster.directory / "first/packages/burnish-0.0.1.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: burnish\nVersion: 0.0.1\n")
    try:
        anywhere = invoke_cli("run", write_recipe(), "--no-eval", "--json", "--scheduler", cluster.address)
        (nowhere,) = run_remotely(cluster, create_recipe())
    finally:
        shutil.rmtree(metadata.parent)
    assert json.loads(anywhere.stdout)["environment"]["worker"].startswith("second")
    assert nowhere.exit_code == 3
    assert "It has Burnish 0.0.1" in nowhere.error


def test_a_job_that_crashes_costs_neither_the_worker_nor_the_other_jobs(cluster):
    Path("crash.py").write_text("import os\n\ndef feeds():\n    os._exit(9)\n")
    crashed, after = run_remotely(
        cluster, create_recipe(data="crash.py:feeds"), create_recipe(evaluate=False, output="after")
    )
    assert crashed.exit_code == 3
    assert "ended with code 9" in crashed.error
    assert after.report.environment["worker"].startswith("first")


def test_each_job_goes_to_the_worker_that_has_its_target(cluster):
    try:
        require_target(TARGETS["webgpu"])
    except burnish.TargetError as error:
        pytest.skip(str(error))
    jobs = run_remotely(cluster, create_recipe(target=["cpu", "webgpu"]))
    assert [job.report.environment["worker"].split()[0] for job in jobs] == ["first", "second"]
    assert jobs[1].report.result.latency.provider == "WebGpuExecutionProvider"


def test_a_job_stops_when_its_client_does(cluster):
    class Interrupting(engine.Progress):
        def set_status(self, text):
            if Path("begun").exists():
                raise KeyboardInterrupt

    jobs = engine.read_recipes(create_recipe(passes=[create_blocking_pass("first")], evaluate=False))
    with pytest.raises(KeyboardInterrupt):
        engine.run_on_cluster(jobs, cluster.address, Interrupting())
    job_process = wait_for_blocked_process()
    wait_until(lambda: has_ended(job_process) and not list(cluster.directory.glob("first/**/burnish-*")))
    assert not Path("out").exists()


def test_a_lost_workers_job_runs_elsewhere_and_a_target_that_went_with_it_is_an_error(disposable_cluster):
    disposable_cluster.add_workers(first="cpu", second="webgpu")
    movable = create_recipe(passes=[create_blocking_pass("first"), "cleanup", "fp16"], target="cuda", simulate=True)
    burnish.run(movable | {"output": "local"})

    with ThreadPoolExecutor() as threads:
        running = threads.submit(run_remotely, disposable_cluster, movable, create_recipe(output="cpu-only"))
        job_process = wait_for_blocked_process()
        disposable_cluster.kill_process("first")
        moved, stranded = running.result(timeout=180)

    assert moved.report.environment["worker"].startswith("second")
    assert Path("out/model.onnx").read_bytes() == Path("local/model.onnx").read_bytes()
    assert stranded.exit_code == 3
    assert "No remaining worker can run this job for the target cpu" in stranded.error
    assert "It was lost" in stranded.error
    assert not Path("cpu-only").exists()
    wait_until(lambda: has_ended(job_process))


def test_an_empty_cluster_and_a_lost_scheduler_are_errors(disposable_cluster, monkeypatch):
    assert "Start one that can" in run_remotely(disposable_cluster, create_recipe())[0].error
    disposable_cluster.add_workers(second="cpu")
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 2)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(
            run_remotely, disposable_cluster, create_recipe(passes=[create_blocking_pass("second")], evaluate=False)
        )
        wait_for_blocked_process()
        disposable_cluster.kill_process("scheduler")
        (result,) = running.result(timeout=180)
    assert result.exit_code == 3
    assert "was lost" in result.error


def test_an_address_where_nothing_listens_is_an_error(monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = invoke_cli("run", write_recipe(), "--scheduler", f"tcp://127.0.0.1:{unused.getsockname()[1]}")
    assert result.exit_code == 3
    assert "scheduler at tcp://127.0.0.1:" in result.stderr


@pytest.mark.parametrize("address", ["", "tpc://127.0.0.1:1", "tcp://127.0.0.1:port"])
def test_a_malformed_address_is_an_error_that_leaves_no_client_running(address):
    before = set(threading.enumerate())
    result = invoke_cli("run", write_recipe(), "--scheduler", address)
    assert not [thread for thread in set(threading.enumerate()) - before if thread.name == "IO loop"]
    assert result.exit_code == 2
    assert "such as tcp://127.0.0.1:8786" in result.stderr


def test_a_directory_of_components_runs_on_a_worker(cluster):
    recipe = create_generation_recipe(write_encoder_decoder_directory(), ["cleanup"], data=write_prompts(2))
    (job,) = run_remotely(cluster, recipe)
    assert (job.error, job.report.task, job.report.verdict) == (None, "encoder_decoder", "passed")
    assert {"onnx/encoder_model.onnx", "tokenizer.json"} <= {
        Path(name).as_posix() for name in read_directory_contents("out")
    }
