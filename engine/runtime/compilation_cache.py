"""Directories in which providers cache compiled code between runs."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from burnish.passes import lazy_tensors, traversal

from ..support import files
from ..support.cache_paths import get_cache_directory
from ..targets.session_config import SessionConfig

MAX_CACHE_ENTRIES = 16


def prepare_engine_cache(path: Path, model: ir.Model, config: SessionConfig) -> Path:
    """Return a cache directory keyed by the content of `model` and by `config`, and evict the least recently used.

    TensorRT and CoreML key their caches by node names or path, not by weights, so in a shared directory one
    candidate would be measured with another's engine.
    """
    digest = hashlib.sha256(repr((ort.__version__, config, files.compute_file_digest(path))).encode())
    for _, tensor in traversal.get_large_initializers(model):
        for block in lazy_tensors.iter_blocks(tensor):
            digest.update(block.tobytes())
    directory = get_cache_directory() / "engines" / digest.hexdigest()[:32]
    directory.mkdir(parents=True, exist_ok=True)
    directory.touch()
    with suppress(FileNotFoundError):  # Another job is evicting entries concurrently.
        lru_order = sorted(directory.parent.iterdir(), key=lambda other: other.stat().st_mtime)
        for stale in lru_order[:-MAX_CACHE_ENTRIES]:
            shutil.rmtree(stale, ignore_errors=True)
    return directory
