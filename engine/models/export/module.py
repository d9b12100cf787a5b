"""Export any `torch.nn.Module` from example inputs."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...support import plugin_loader
from ...support.errors import ModelError
from .. import image_metadata
from . import forward, tracing
from .errors import DATA_DEPENDENT_CODE
from .spec import UNNAMED_INPUT, ExportRequest, Feed, get_forward_parameters, list_parameter_names


def call_module_function(reference: str) -> tuple[Any, Any]:
    """Return the module that `file.py:function` returns, and the example inputs that it returns with it, if any."""
    function, (file, _) = plugin_loader.load_symbol(reference), plugin_loader.split_symbol_reference(reference)
    try:
        result = function if isinstance(function, torch.nn.Module) else function()
    except (Exception, SystemExit) as error:
        raise ModelError(plugin_loader.describe_failure(error, file), "plugin_failed") from error
    module, inputs = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(module, torch.nn.Module):
        expected = "a torch.nn.Module, or (module, example inputs)"
        raise ModelError(f"{reference} returned a {type(module).__name__}. Expected {expected}.", "not_a_module")
    return module, inputs


def convert_example_inputs(module: Any, inputs: Any) -> Feed:
    """Return a tensor, a tuple of positional tensors or a mapping as a feed."""
    if isinstance(inputs, Mapping):
        return inputs
    tensors = inputs if isinstance(inputs, tuple | list) else (inputs,)
    return dict(zip(_iter_parameter_names(module), tensors, strict=False))


@contextmanager
def prepare_for_inference(module: Any) -> Iterator[Any]:
    """Yield `module` in evaluation mode on the CPU, and leave the caller's object as it was."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    module = getattr(module, "_orig_mod", module)  # The module inside torch.compile's wrapper.
    if any(tensor.device.type != "cpu" for tensor in module.state_dict().values() if torch.is_tensor(tensor)):
        module = copy.deepcopy(module).cpu()
    modes = {submodule: submodule.training for submodule in module.modules()}
    try:
        with torch.no_grad():
            yield module.eval()
    finally:
        for submodule, is_training in modes.items():
            submodule.training = is_training


def export_module(module: Any, example_feeds: Sequence[Feed], request: ExportRequest, path: Path) -> None:
    timm_config = getattr(module, "pretrained_cfg", None)
    settings = image_metadata.convert_timm_settings(timm_config) if timm_config else {}
    default_size = image_metadata.get_output_size(settings, 0)
    image_size = request.spec.image_shape or (default_size if settings else None)
    if not example_feeds and image_size:
        shape = (1, settings.get("num_channels", 3), *image_size)
        example_feeds = [{UNNAMED_INPUT: torch.randn(shape, generator=torch.Generator().manual_seed(0))}]
    if not example_feeds:
        raise ModelError(
            f"{request.name} needs example inputs to be exported. Give `feeds` or array `data`, set "
            "`export.image_size`, or return (module, example inputs) from the function.",
            "no_example_inputs",
        )
    feeds = [_convert_to_tensors(module, feed) for feed in example_feeds]
    metadata = {}
    if settings and len(image_shape := next(iter(feeds[0].values())).shape) == 4:
        value = image_metadata.serialize_processor_settings(settings, default_size, tuple(image_shape[2:]))
        metadata[image_metadata.METADATA_KEY] = value
    program = forward.ForwardProgram(module, _call_module, feeds, _infer_dynamic_axes(feeds), metadata)
    try:
        forward.export_program(program, request, path, tracing.MIN_DYNAMO_OPSET)
    except ModelError as error:
        # A module that loops over its batch in Python is right only at the size of its examples.
        has_equal_shapes = len({tuple(tensor.shape for tensor in feed.values()) for feed in feeds}) == 1
        if error.code == DATA_DEPENDENT_CODE or request.spec.dynamic_axes is not None or not has_equal_shapes:
            raise
        forward.export_program(replace(program, default_axes={}), request, path, tracing.MIN_DYNAMO_OPSET)


def _iter_parameter_names(module: Any) -> Iterator[str]:
    names = list_parameter_names(module)
    return itertools.chain(names, (f"input_{index}" for index in itertools.count(len(names))))


def _convert_to_tensors(module: Any, feed: Feed) -> Feed:
    """Floats take the type of the module's weights, since NumPy's default is float64."""
    float_type = next((item.dtype for item in module.parameters() if item.is_floating_point()), torch.float32)
    names = list(feed) if list(feed) != [UNNAMED_INPUT] else [next(_iter_parameter_names(module))]
    tensors = [torch.as_tensor(value).detach().cpu() for value in feed.values()]
    return {n: t.to(float_type) if t.dtype == torch.float64 else t for n, t in zip(names, tensors, strict=True)}


def _call_module(module: Any, feed: Feed) -> dict[str, Any]:
    """Inputs are passed by keyword if `forward` takes their names, and otherwise in order."""
    parameters = get_forward_parameters(module)
    has_keywords = any(item.kind is item.VAR_KEYWORD for item in parameters.values()) and feed.keys() & parameters
    results = module(**feed) if feed.keys() <= parameters.keys() or has_keywords else module(*feed.values())
    return dict(_iter_named_tensors(results, ""))


def _iter_named_tensors(results: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Name each tensor by its path in `results`: `output`, `output_0`, `boxes` or `features_0`."""
    if isinstance(results, torch.Tensor):
        yield name or "output", results
    elif isinstance(results, Mapping) or hasattr(results, "_asdict") or hasattr(results, "__dataclass_fields__"):
        entries = results if isinstance(results, Mapping) else getattr(results, "_asdict", lambda: vars(results))()
        for key, value in entries.items():
            yield from _iter_named_tensors(value, f"{name}_{key}" if name else str(key))
    elif isinstance(results, tuple | list):
        for index, value in enumerate(results):
            yield from _iter_named_tensors(value, f"{name or 'output'}_{index}")


def _infer_dynamic_axes(feeds: Sequence[Feed]) -> forward.AxisNames:
    """Return the batch axis, the sequence axis of token inputs, and each axis whose size differs between `feeds`."""
    axes: dict[str, dict[int, str]] = {name: {} for name in feeds[0]}
    names_by_sizes: dict[tuple[bool, tuple[int, ...]], str] = {}
    for name, tensor in feeds[0].items():
        for index in range(tensor.ndim):
            sizes = tuple(feed[name].shape[index] for feed in feeds)
            key, axis = (index == 0, sizes), f"{name}_{index}"
            if index == 0 and "batch" not in names_by_sizes.values():
                axis = "batch"
            elif index == 1 and tensor.ndim == 2 and not tensor.is_floating_point():
                axis = axis if "sequence" in names_by_sizes.values() else "sequence"
            elif len(set(sizes)) == 1 and not (index == 0 and key in names_by_sizes):
                continue
            # The height and width of square images are separate axes.
            is_repeated = names_by_sizes.get(key) in axes[name].values()
            axes[name][index] = axis if is_repeated else names_by_sizes.setdefault(key, axis)
    return axes
