"""NVIDIA's TensorRT-RTX compiler, which needs no GPU. These functions run in a subprocess."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..support.errors import RecipeError, TargetError
from ..targets.session_config import ShapeRanges

_ARCHITECTURES = ("sm86", "sm89", "sm120", "sm121")
_ASSERTION_PATTERN = re.compile(r"^Assertion failed: .*?: (?=[A-Z])")
"""The C++ condition that the parser puts before its reason."""


def find_parser_errors(path: Path) -> list[tuple[str, str]]:
    """Return (node name, reason) for each parser error. The parser stops at the first node that it cannot import."""
    return _ParsedNetwork(path).errors


def build_engine(path: Path, options: Mapping[str, str], shapes: ShapeRanges, engine_path: Path) -> str:
    """Write the engine to `engine_path` and return the compiler's version."""
    parsed = _ParsedNetwork(path)
    if parsed.errors:
        lines = "".join(f"\n  {name or 'the graph'}: {reason}" for name, reason in parsed.errors)
        raise TargetError(
            f"NVIDIA's compiler rejects the model:{lines}\nAn engine must contain every node. Without `compile`, the "
            "provider runs such nodes on the CPU; `burnish inspect MODEL --target tensorrt-rtx` lists them.",
            "compiler_rejected",
        )
    engine = parsed.builder.build_serialized_network(parsed.network, _create_builder_config(parsed, options, shapes))
    if engine is None:
        raise RuntimeError("it parsed every node, but could not build an engine")
    engine_path.write_bytes(engine)
    return str(parsed.trt.__version__)


class _ParsedNetwork:
    """A network with its builder, and the parser, which owns its weights."""

    def __init__(self, path: Path) -> None:
        import tensorrt_rtx as trt

        self.trt = trt
        self._logger = trt.Logger(trt.Logger.ERROR)
        self.builder = trt.Builder(self._logger)
        # The model's own types set each layer's precision, as they do in the provider.
        self.network = self.builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        self._parser = trt.OnnxParser(self.network, self._logger)
        accepted = self._parser.parse_from_file(str(path))
        errors = map(self._parser.get_error, range(self._parser.num_errors))
        self.errors = list(dict.fromkeys((error.node_name(), _format_parser_error(error)) for error in errors))
        if not accepted and not self.errors:
            raise RuntimeError("it could not read the model")


def _format_parser_error(error: Any) -> str:
    reason = _ASSERTION_PATTERN.sub("", " ".join(error.desc().split()))
    return f"{error.node_operator()} is not supported here: {reason}" if error.node_operator() else reason


def _create_builder_config(parsed: _ParsedNetwork, options: Mapping[str, str], shapes: ShapeRanges) -> Any:
    trt, builder = parsed.trt, parsed.builder
    config = builder.create_builder_config()
    if architecture := options.get("nv_target_sm", "").lower():
        if architecture not in _ARCHITECTURES:
            raise RecipeError(f"target.options.nv_target_sm is one of {', '.join(_ARCHITECTURES)}, not {architecture}.")
        config.num_compute_capabilities = 1
        config.set_compute_capability(getattr(trt.ComputeCapability, architecture.upper()), 0)
    if workspace := int(options.get("nv_max_workspace_size", 0)):
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
    if shapes:
        profile = builder.create_optimization_profile()
        for name, shape_range in shapes.items():
            profile.set_shape(name, *shape_range)
        config.add_optimization_profile(profile)
    return config
