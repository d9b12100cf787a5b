"""The cache keys of one job, and its cached final output."""

import json
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from burnish.passes import base

from ..cache.keys import compute_key, compute_pass_key, compute_result_key, compute_source_key, describe_software
from ..cache.store import Cache
from ..models.components import find_bundle_auxiliary_files, find_component_files, select_copied_files
from ..recipe.spec import Recipe
from ..results.codec import from_json, to_json
from ..results.records import ComponentInfo, DatasetInfo, Row
from ..support.errors import ModelError
from ..support.files import FileSnapshot, compute_total_size, list_files


@dataclass(frozen=True)
class RunRecord:
    """The measured part of a report."""

    rows: tuple[Row, ...]
    data: DatasetInfo | None
    task: str = "forward"
    components: tuple[ComponentInfo, ...] = ()


@dataclass
class RunCache:
    recipe: Recipe
    model_path: Path
    directory: Path
    device: str | None
    is_lossy: bool
    read_model_files: Callable[[], list[Path]]
    """Returns the ONNX files with their external data. It parses them, so it is called only on a miss."""
    fingerprint_data: Callable[[FileSnapshot], Any]
    _cache: Cache = field(default_factory=Cache)
    _model_snapshot: FileSnapshot = field(default_factory=FileSnapshot)
    _input_snapshot: FileSnapshot = field(default_factory=FileSnapshot)

    @cached_property
    def model_files(self) -> list[Path]:
        """The components' files, their external data and the auxiliary files."""
        parent = self.model_path if self.model_path.is_dir() else self.model_path.parent
        components = list(self._component_digests)
        names = [file.relative_to(parent).as_posix() for file in components if parent == self.model_path]
        key = compute_key("files", names, list(self._component_digests.values()), describe_software())
        if directory := self.fetch_entry(key):
            data_files = [parent / name for name in json.loads((directory / "names.json").read_bytes())]
        else:
            data_files = [file for file in self.read_model_files() if file not in components]
            text = json.dumps(
                [str(file.relative_to(parent) if file.is_relative_to(parent) else file) for file in data_files]
            )
            self.store_entry(key, 0, lambda directory: (directory / "names.json").write_text(text, encoding="utf-8"))
        return [*components, *data_files, *find_bundle_auxiliary_files(self.model_path).values()]

    def compute_step_key(self, steps: tuple[base.Pass, ...]) -> str:
        key = self._source_key
        for step in steps:
            key = compute_pass_key(key, step, self._input_snapshot)
        return key

    def fetch_run_record(self) -> tuple[RunRecord, Path] | None:
        """Return the cached record and a temporary directory with its output files."""
        directory = self.fetch_entry(self._compute_result_key(self.recipe))
        if directory is None:
            return None
        record = from_json(RunRecord, (directory / "finished.json").read_bytes())
        return replace(record, rows=tuple(replace(row, cached=True) for row in record.rows)), directory / "files"

    def store_run_record(self, recipe: Recipe, record: RunRecord, files: Path) -> None:
        def write_entry(directory: Path) -> None:
            shutil.copytree(files, directory / "files", copy_function=shutil.copyfile)
            (directory / "finished.json").write_text(to_json(record), encoding="utf-8")

        self.store_entry(self._compute_result_key(recipe), compute_total_size(list_files(files)), write_entry)

    def fetch_entry(self, key: str) -> Path | None:
        directory = Path(tempfile.mkdtemp(dir=self.directory)) / "cached"
        return directory if self._cache.fetch_entry(key, directory) else None

    def store_entry(self, key: str, size: int, write_entry: Callable[[Path], object]) -> None:
        """A result is stored only if every file that its key covers still has the hashed content."""
        self.check_model_unchanged()
        if self._input_snapshot.find_changed_file() is None:
            self._cache.store_entry(key, size, write_entry)

    def check_model_unchanged(self) -> None:
        if file := self._model_snapshot.find_changed_file():
            raise ModelError(
                f"{file} was modified during the run. Run again once it is completely written.", "model_modified"
            )

    @cached_property
    def _source_key(self) -> str:
        digests = [
            self._component_digests.get(file)
            or (file.name, file.is_file() and self._model_snapshot.compute_digest(file))
            for file in self.model_files
        ]
        data = self.fingerprint_data(self._input_snapshot)
        return compute_source_key(self.recipe, self._input_snapshot, digests, data, self.is_lossy, self.device)

    @cached_property
    def _component_digests(self) -> dict[Path, str]:
        files = find_component_files(self.model_path).values()
        try:
            return {file: self._model_snapshot.compute_digest(file) for file in files}
        except OSError:
            self.read_model_files()  # The reader raises a more specific error.
            raise

    def _compute_result_key(self, recipe: Recipe) -> str:
        names = [file.relative_to(self.model_path.parent).as_posix() for file in self._component_digests]
        names += select_copied_files(find_bundle_auxiliary_files(self.model_path), recipe.output)
        return compute_result_key(self.compute_step_key(recipe.passes), recipe, " ".join(names))
