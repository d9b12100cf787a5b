"""Write a report and its files to the output directory, or under `rejected/` if the run did not pass."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from ..rendering.html_report import render_page
from ..rendering.markdown import render_markdown
from ..results.codec import to_json
from ..results.records import Report
from ..results.redaction import map_image_paths, redact_location, redact_paths
from ..support.errors import OutputError
from .atomic_directory import AtomicOutputDirectory
from .recipe_file import REJECTED_DIRECTORY

REPORT_FILES = ("report.json", "report.html", "report.md")
MODEL_FILE, REJECTED_MODEL_FILE = "model.onnx", "rejected.onnx"


class ReportWriter:
    def __init__(self, output: Path, inputs: Iterable[Path]) -> None:
        """`inputs` are the files that the run reads, which it must never replace."""
        inputs = self._inputs = list(inputs)
        self._accepted = AtomicOutputDirectory(output, inputs)
        self._rejected = AtomicOutputDirectory(output / REJECTED_DIRECTORY, inputs)

    def check_writable(self, names: Iterable[str], *, with_model: bool) -> None:
        """Raise `OutputError` before any work if the reports and the files in `names` could not be written."""
        path = self._accepted.path
        if not with_model and all((path / name).exists() for name in ("recipe.yaml", "report.json")):
            raise OutputError(f"{path} holds the result of a run. Choose another directory with --output.", "has_run")
        names = [*REPORT_FILES, *names]
        for directory, model in ((self._accepted, MODEL_FILE), (self._rejected, REJECTED_MODEL_FILE)):
            directory.check_writable([*names, model, f"{model}.data"] if with_model else names)

    def publish_report(self, passed: bool, start_time: float, write_files: Callable[[Path], Report]) -> Report:
        """`write_files` writes the run's other files to the directory that it receives, and returns the report."""
        destination = self._accepted if passed else self._rejected
        with destination.begin_transaction() as directory:
            report = write_files(directory)
            files = sorted({*(entry.name for entry in directory.iterdir()), *REPORT_FILES})
            report = replace(add_timestamps(report, start_time), output=str(destination.path), files=tuple(files))
            redacted = redact_paths(report, self._inputs)
            stored = map_image_paths(redacted, lambda path: redact_location(path, destination.path))
            texts = to_json(stored), render_page(redacted), render_markdown(stored)
            for name, text in zip(REPORT_FILES, texts, strict=True):
                (directory / name).write_text(text, encoding="utf-8", errors="backslashreplace")
            if passed:
                self._rejected.remove_output()
        return report


def add_timestamps(report: Report, start_time: float) -> Report:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    return replace(report, created=now, seconds=time.perf_counter() - start_time)
