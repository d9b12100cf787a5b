"""Export one stateless forward pass, and verify it at other sizes of each dynamic axis."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from ...support.errors import ModelError
from ..writer import write_model
from . import tracing
from .errors import DATA_DEPENDENT_CODE, create_mismatch_error, translate_errors
from .spec import ExportRequest, Feed
from .tracing import PositionalWrapper
from .verification import TOLERANCE, is_within_tolerance, open_session

type AxisNames = Mapping[str, Mapping[int, str]]
"""By input name, the name of each dynamic axis by its index."""


@dataclass(frozen=True)
class ForwardProgram:
    network: Any
    call_network: tracing.NetworkCall
    feeds: Sequence[Feed]
    """The first is traced, and all are verified."""
    default_axes: AxisNames
    """Each of these axes is dynamic if the network accepts another size for it."""
    metadata: Mapping[str, str] = field(default_factory=dict)


def export_program(program: ForwardProgram, request: ExportRequest, path: Path, default_opset: int) -> None:
    name, opset = request.name, request.spec.opset or default_opset
    with translate_errors(f"{name} does not run on {_format_shapes(program.feeds[0])}"):
        output_names = list(program.call_network(program.network, program.feeds[0]))
    result_keys = _select_outputs(output_names, request)
    wrapper = PositionalWrapper(program.network, program.call_network, list(program.feeds[0]), result_keys)
    axes, example = _select_axes(wrapper, program, request)
    resized_feeds = {axis: _find_resized_feed(wrapper, example, axes, axis) or example for axis in _list_axes(axes)}
    shapes = _infer_shapes(wrapper, example, resized_feeds, axes)
    feeds = [feed for feed in program.feeds if _matches_shapes(feed, shapes)] + list(resized_feeds.values())
    _declare_data_dependent_axes(wrapper, feeds, shapes)

    def export_and_verify(exporter: tracing.Exporter) -> None:
        with translate_errors(f"{name} cannot be exported"), TemporaryDirectory(dir=path.parent) as directory:
            model = tracing.export_graph(exporter, wrapper, example, shapes, opset, Path(directory))
            model.metadata_props.update(program.metadata)
            write_model(model, path)
        with translate_errors(f"The export of {name} does not run"):
            _verify_export(wrapper, feeds, path, name)

    if opset >= tracing.MIN_DYNAMO_OPSET:
        try:
            export_and_verify(tracing.export_with_dynamo)
            return
        except ModelError as error:
            # A trace would freeze a branch that depends on the data, and pass on examples that all take it.
            if opset > tracing.MAX_TORCHSCRIPT_OPSET or error.code == DATA_DEPENDENT_CODE:
                raise
    export_and_verify(tracing.export_with_torchscript)


def _select_outputs(result_keys: Sequence[str], request: ExportRequest) -> dict[str, str]:
    """Return the key of the network's result for each output name."""
    names = request.spec.outputs or result_keys
    if not result_keys:
        raise ModelError(f"{request.name} returns no tensor.", "export_failed")
    if set(names) <= set(result_keys):
        return {name: name for name in names}
    if len(names) == len(result_keys) and all(key.startswith("output") for key in result_keys):
        return dict(zip(names, result_keys, strict=True))
    unknown = next(name for name in names if name not in result_keys)
    problem = f"`export.outputs`: {request.name} has no output '{unknown}'. It returns {', '.join(result_keys)}."
    raise ModelError(problem, "invalid_export_option")


def _select_axes(wrapper: PositionalWrapper, program: ForwardProgram, request: ExportRequest) -> tuple[AxisNames, Feed]:
    """Return the dynamic axes, and the feed to trace, in which none has the size 1 that the exporter specializes."""
    example, requested = program.feeds[0], request.spec.dynamic_axes
    axes = {name: dict(indices) for name, indices in program.default_axes.items()} if requested is None else {}
    for name, indices in (requested or {}).items():
        if name not in example or not all(0 <= index < example[name].ndim for index in indices.values()):
            problem = f"'{name}' is not an input, or has no such axis. The inputs are {_format_shapes(example)}."
            raise ModelError(f"`export.dynamic_axes`: {problem}", "invalid_export_option")
        axes[name] = {index: axis for axis, index in indices.items()}
    for axis in _list_axes(axes):
        if resized := _find_resized_feed(wrapper, example, axes, axis):
            example = resized if _get_axis_size(example, axes, axis) == 1 else example
        elif requested is None:
            axes = {name: {i: other for i, other in indices.items() if other != axis} for name, indices in axes.items()}
        else:
            problem = f"{request.name} fails in PyTorch when the axis '{axis}' of {_format_shapes(example)} is resized"
            raise ModelError(f"`export.dynamic_axes`: {problem}. Leave that axis static.", "invalid_export_option")
    return axes, example


def _list_axes(axes: AxisNames) -> list[str]:
    return list(dict.fromkeys(axis for indices in axes.values() for axis in indices.values()))


def _get_axis_size(feed: Feed, axes: AxisNames, axis: str) -> int:
    return next(int(feed[name].shape[i]) for name, indices in axes.items() for i in indices if indices[i] == axis)


def _find_resized_feed(wrapper: PositionalWrapper, feed: Feed, axes: AxisNames, axis: str) -> Feed | None:
    """Return `feed` repeated or truncated along `axis`, at the first size that the network accepts."""
    size = _get_axis_size(feed, axes, axis)
    for new_size in (2 * size, size // 2) if size > 2 else (size + 1,):
        resized = dict(feed)
        for name, index in ((name, i) for name, indices in axes.items() for i in indices if indices[i] == axis):
            resized[name] = resized[name].index_select(index, torch.arange(new_size) % resized[name].shape[index])
        with suppress(Exception):  # The network's own code can raise anything.
            wrapper.run_feed(resized)
            return resized
    return None


def _infer_shapes(
    wrapper: PositionalWrapper, example: Feed, resized_feeds: Mapping[str, Feed], axes: AxisNames
) -> dict[str, list[int | str]]:
    """Return the shapes of the inputs and outputs. An output's axis is dynamic if it changes with an input's axis."""
    outputs = wrapper.run_feed(example)
    shapes: dict[str, list[int | str]] = {
        name: [axes.get(name, {}).get(index, size) for index, size in enumerate(tensor.shape)]
        for name, tensor in {**example, **outputs}.items()
    }
    for axis, feed in resized_feeds.items():
        axis_sizes = (_get_axis_size(example, axes, axis), _get_axis_size(feed, axes, axis))
        for name, tensor in wrapper.run_feed(feed).items():
            for index, sizes in enumerate(zip(outputs[name].shape, tensor.shape, strict=False)):
                if sizes[0] != sizes[1]:
                    is_axis = sizes == axis_sizes and isinstance(shapes[name][index], int)
                    shapes[name][index] = axis if is_axis else f"{name}_{index}"
    return shapes


def _declare_data_dependent_axes(
    wrapper: PositionalWrapper, feeds: Sequence[Feed], shapes: dict[str, list[int | str]]
) -> None:
    """Make each output axis dynamic whose size follows the values of the inputs, as after a filter."""
    zeros = {name: torch.zeros_like(value) if value.is_floating_point() else value for name, value in feeds[0].items()}
    for feed in (*feeds, zeros):
        with suppress(Exception):  # The network may not accept zeros.
            for name, tensor in wrapper.run_feed(feed).items():
                for index, (dim, size) in enumerate(zip(shapes[name], tensor.shape, strict=False)):
                    shapes[name][index] = f"{name}_{index}" if isinstance(dim, int) and dim != size else dim


def _matches_shapes(feed: Feed, shapes: tracing.Shapes) -> bool:
    dims = (pair for name, tensor in feed.items() for pair in zip(shapes[name], tensor.shape, strict=False))
    return all(isinstance(dim, str) or dim == size for dim, size in dims)


def _verify_export(wrapper: PositionalWrapper, feeds: Sequence[Feed], path: Path, name: str) -> None:
    run_session = open_session(path)
    for feed in feeds:
        results = run_session(feed)
        for output_name, expected in wrapper.run_feed(feed).items():
            tolerance = max(TOLERANCE, 10 * torch.finfo(expected.dtype).eps) if expected.is_floating_point() else 0
            if not is_within_tolerance(results[output_name], expected.double(), tolerance):
                raise create_mismatch_error(name, output_name, f"for {_format_shapes(feed)}")


def _format_shapes(feed: Feed) -> str:
    return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in feed.items())
