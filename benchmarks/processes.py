"""Time whole processes in turns, with their peak memory. Linux and macOS."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

BURNISH = (sys.executable, "-m", "burnish")

# Without these two, ONNX Runtime and Olive try to upload telemetry.
_ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "CI": "true"}


@dataclass(frozen=True)
class ProcessCommand:
    arguments: Sequence[object]
    stale_directories: Sequence[Path] = ()
    """Directories to delete before each run, such as a cache."""
    exit_code: int = 0


@dataclass(frozen=True)
class ProcessCost:
    seconds: float
    megabytes: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def run_once(command: ProcessCommand, directory: Path) -> ProcessCost:
    for stale_directory in command.stale_directories:
        shutil.rmtree(stale_directory, ignore_errors=True)
    arguments = [str(argument) for argument in command.arguments]
    environment = _ENVIRONMENT | {"BURNISH_CACHE": str(directory / "cache")}
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(arguments, cwd=directory, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != command.exit_code:
            log.seek(0)
            sys.exit(f"{' '.join(arguments)} exited with {process.returncode}:\n{log.read().decode()[-3000:]}")
    return ProcessCost(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


def run_interleaved(commands: Sequence[ProcessCommand], directory: Path, repeats: int) -> list[ProcessCost]:
    """The median cost of each command."""
    rounds = [[run_once(command, directory) for command in commands] for _ in range(repeats)]
    return [
        ProcessCost(
            statistics.median(cost.seconds for cost in costs), statistics.median(cost.megabytes for cost in costs)
        )
        for costs in zip(*rounds, strict=True)
    ]


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*headings: str) -> None:
    print_row(*headings)
    print("|" + "---|" * len(headings))
