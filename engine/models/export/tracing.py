"""Call PyTorch's two exporters, and give their graphs the same declarations."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import onnx_ir as ir
import torch

from ..reader import read_raw_model
from . import graph_edits
from .spec import Feed

MIN_DYNAMO_OPSET = 18
"""PyTorch's default exporter cannot always convert to a lower opset. The TorchScript exporter writes those directly."""
MAX_TORCHSCRIPT_OPSET = 20

type Shapes = Mapping[str, Sequence[int | str]]
"""By input and output name, the size of each static axis and the name of each dynamic one."""
type NetworkCall = Callable[[Any, Feed], dict[str, Any]]
"""Runs a network on a feed, and returns its tensors by name."""
type Exporter = Callable[[PositionalWrapper, Feed, Shapes, int, Path], ir.Model]
"""Takes the traced feed, the opset, and a directory for files that the model reads its weights from."""


class PositionalWrapper(torch.nn.Module):  # type: ignore[misc]
    """Gives a network the tuples of input and output tensors that tracing requires."""

    def __init__(
        self, network: Any, call_network: NetworkCall, input_names: Sequence[str], result_keys: Mapping[str, str]
    ) -> None:
        """`result_keys` has the key in the results of `call_network` for each output name."""
        super().__init__()
        self.network, self._call_network, self._result_keys = network, call_network, result_keys
        self.input_names, self.output_names = list(input_names), list(result_keys)
        self.eval()

    def forward(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        results = self._call_network(self.network, dict(zip(self.input_names, inputs, strict=True)))
        return tuple(results[key] for key in self._result_keys.values())

    def copy_arguments(self, feed: Feed) -> tuple[Any, ...]:
        """A network may modify its inputs in place."""
        return tuple(feed[name].clone() for name in self.input_names)

    def run_feed(self, feed: Feed) -> dict[str, Any]:
        return dict(zip(self.output_names, self(self.copy_arguments(feed)), strict=True))


def export_graph(
    exporter: Exporter, wrapper: PositionalWrapper, example: Feed, shapes: Shapes, opset: int, directory: Path
) -> ir.Model:
    model = exporter(wrapper, example, shapes, opset, directory)
    graph_edits.declare_shapes(model, shapes)
    graph_edits.share_tied_weights(model)
    return model


def export_with_torchscript(
    wrapper: PositionalWrapper, example: Feed, shapes: Shapes, opset: int, directory: Path
) -> ir.Model:
    path = Path(mkdtemp(dir=directory), "traced.onnx")
    torch.onnx.export(
        wrapper,
        (wrapper.copy_arguments(example),),
        str(path),
        input_names=wrapper.input_names,
        output_names=wrapper.output_names,
        dynamic_axes={name: _get_dynamic_axes(shape) for name, shape in shapes.items()},
        opset_version=opset,
        dynamo=False,
    )
    return read_raw_model(path)


def export_with_dynamo(
    wrapper: PositionalWrapper, example: Feed, shapes: Shapes, opset: int, directory: Path
) -> ir.Model:
    program = torch.onnx.export(
        wrapper,
        kwargs={"inputs": wrapper.copy_arguments(example)},
        dynamic_shapes=create_dynamic_shapes(wrapper, shapes),
        opset_version=opset,
        verbose=False,
    )
    return rename_dynamo_graph(program.model, wrapper)


def create_dynamic_shapes(wrapper: PositionalWrapper, shapes: Shapes) -> dict[str, Any]:
    axes = (_get_dynamic_axes(shapes[name]) for name in wrapper.input_names)
    return {"inputs": tuple(dict.fromkeys(indices, torch.export.Dim.AUTO) or None for indices in axes)}


def rename_dynamo_graph(model: ir.Model, wrapper: PositionalWrapper) -> ir.Model:
    graph_edits.rename_interface(model, wrapper.input_names, wrapper.output_names)
    graph_edits.rename_nodes_by_module(model)
    graph_edits.remove_debug_metadata(model)
    return model


def _get_dynamic_axes(shape: Sequence[int | str]) -> dict[int, str]:
    return {index: dim for index, dim in enumerate(shape) if isinstance(dim, str)}
