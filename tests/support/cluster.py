"""A real Dask scheduler and workers, each a process with its own directory, on the loopback address only."""

import contextlib
import json
import os
import subprocess
import sys
import time

LOOPBACK_ARGUMENTS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(condition, timeout=180):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.1)
    return result


class LocalCluster:
    def __init__(self, directory):
        self.directory = directory
        self.processes = {}
        scheduler_file = directory / "scheduler.json"
        self._start_process("scheduler", "dask_scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        self._scheduler_file = scheduler_file

    @property
    def address(self):
        def read_address():
            with contextlib.suppress(FileNotFoundError, ValueError):
                return json.loads(self._scheduler_file.read_bytes())["address"]

        return wait_until(read_address)

    def add_workers(self, **targets):
        """By name, the targets that each worker offers."""
        from distributed import Client

        for name, enabled_targets in targets.items():
            options = ["--name", name, "--no-nanny", "--nthreads", "1", "--local-directory", self.directory / name]
            self._start_process(name, "dask_worker", self.address, *options, BURNISH_TARGETS=enabled_targets)
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(sum(p.poll() is None for p in self.processes.values()) - 1, timeout=180)

    def kill_process(self, name):
        self.processes[name].kill()
        self.processes[name].wait()

    def close(self):
        for name in reversed(self.processes):
            self.kill_process(name)

    def _start_process(self, name, program, *arguments, **variables):
        process_directory = self.directory / name
        (process_directory / "packages").mkdir(parents=True)
        variables |= {
            "BURNISH_CACHE": process_directory / "cache",
            "PYTHONPATH": process_directory / "packages",
            "WORKER_NAME": name,
        }
        variables |= {
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "false",
            "DASK_TEMPORARY_DIRECTORY": process_directory,
        }
        with (process_directory / "log.txt").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.{program}", *map(str, arguments), *LOOPBACK_ARGUMENTS],
                cwd=process_directory,
                env=os.environ | {key: str(value) for key, value in variables.items()},
                stdout=log,
                stderr=log,
            )
