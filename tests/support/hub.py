"""A directory that stands in for a repository of the Hugging Face hub."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
from huggingface_hub import constants

COMMIT = "c" * 40


class LocalHub:
    """Serves the directory `files` as the repository org/repo, into a cache of the hub's layout."""

    def __init__(self, directory, monkeypatch):
        self.files, self.requests, self.commit = directory / "remote", [], COMMIT
        self.files.mkdir()
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(directory / "hub"))
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", self.download_file)
        monkeypatch.setattr(huggingface_hub, "model_info", self.get_model_info)

    def add_files(self, contents):
        for name, content in contents.items():
            (self.files / name).parent.mkdir(parents=True, exist_ok=True)
            (self.files / name).write_bytes(content)

    def download_file(self, repo, file, *, revision, cache_dir):
        self.requests.append((file, revision))
        repository = Path(cache_dir) / "models--org--repo"
        commit = revision if len(revision) == len(COMMIT) else self.commit
        path, reference = repository / "snapshots" / commit / file, repository / "refs" / revision
        for directory in (path.parent, reference.parent):
            directory.mkdir(parents=True, exist_ok=True)
        reference.write_text(commit)
        return shutil.copy(self.files / file, path)

    def get_model_info(self, repo, *, revision):
        self.requests.append((repo, revision))
        names = [file.relative_to(self.files).as_posix() for file in self.files.rglob("*") if file.is_file()]
        return SimpleNamespace(sha=self.commit, siblings=[SimpleNamespace(rfilename=name) for name in names])
