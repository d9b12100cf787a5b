"""Fold the normalization and the layout of an image input into the model."""

from typing import TYPE_CHECKING

import numpy as np
import onnx_ir as ir

from ..base import Outcome, PassError
from ..context import Context, Tensors
from ..edit import EditOutcome
from ..graph import traversal
from .interface import create_builder, declare_value, get_named_value, index_by_name

if TYPE_CHECKING:
    from . import Preprocess

_MAX_PIXEL_OVERSHOOT = 64
"""Bicubic resizing in floats overshoots 0..255 by less. Data with another normalization is further outside."""


def fold_preprocessing(model: ir.Model, options: Preprocess, context: Context) -> Outcome:
    """The engine has resolved `options.preset`, so that the other options are complete."""
    image, channel_axis = _find_image_input(model, options.input)
    assert image.shape is not None and image.dtype is not None
    name, dtype, dimensions = image.name or "", image.dtype, list(image.shape)
    scale, mean, std = (
        np.array(default if option is None else option, np.float32).reshape(-1, *[1] * (3 - channel_axis))
        for option, default in ((options.scale, 1 / 255), (options.mean, 0), (options.std, 1))
    )
    if {len(mean), len(std)} - {1, dimensions[channel_axis]}:
        raise PassError(f"preprocess: {name!r} has {dimensions[channel_axis]} channel. Give one `mean` and `std`.")
    new_channel_axis = 3 if options.layout == "nhwc" else 1
    order = {(3, 1): [0, 3, 1, 2], (1, 3): [0, 2, 3, 1]}.get((new_channel_axis, channel_axis), [0, 1, 2, 3])
    inverse_order = np.argsort(order).tolist()
    channels = [0] if dimensions[channel_axis] == 1 else [2, 1, 0] if options.channels == "bgr" else [0, 1, 2]
    factor, offset = scale / std, -mean / std

    pixels = declare_value(ir.Value(name=name), ir.DataType.UINT8, [dimensions[axis] for axis in inverse_order])
    model.opset_imports.setdefault("", 17)
    builder = create_builder(model, "preprocess")
    result = builder.add_op("Cast", pixels, to=int(ir.DataType.FLOAT))
    if order != sorted(order):
        result = builder.add_op("Transpose", result, perm=order)
    if channels != sorted(channels):
        result = builder.add_op("Gather", result, channels, axis=channel_axis)
    if (factor != 1).any():
        result = builder.add_op("Mul", result, factor)
    if offset.any():
        result = builder.add_op("Add", result, offset)
    if dtype != ir.DataType.FLOAT:
        result = builder.add_op("Cast", result, to=int(dtype))
    traversal.replace_uses({image: result})
    model.graph.inputs[:] = [pixels if value is image else value for value in model.graph.inputs]
    builder.insert_nodes(model.graph[0], before=True)

    def restore_feed(feed: Tensors) -> Tensors:
        planes = feed[name].astype(np.float32).transpose(order).take(channels, channel_axis)
        return {**feed, name: (planes * factor + offset).astype(dtype.numpy(), order="C")}

    def convert_feed(feed: Tensors) -> Tensors:
        planes = (feed[name] * std + mean) / scale
        if (np.abs(planes - 127.5) > 127.5 + _MAX_PIXEL_OVERSHOOT).any():
            raise PassError(
                f"preprocess: undoing the normalization of the data's {name!r} gives pixels from {planes.min():.0f} "
                f"to {planes.max():.0f}, outside 0..255. Check `mean`, `std` and `scale`, or give uint8 data.",
                "normalization_mismatch",
            )
        array = planes.round().clip(0, 255).take(channels, channel_axis).transpose(inverse_order)
        return {**feed, name: array.astype(np.uint8, order="C")}

    means, stds = (" ".join(f"{value:g}" for value in array.flat) for array in (mean, std))
    formula = f"(pixel * {scale.item():.4g} - [{means}]) / [{stds}]" + (", as BGR" * (options.channels == "bgr"))
    return EditOutcome(
        model,
        True,
        f"{name} takes uint8 {options.layout.upper()}",
        notes=(f"The model now computes {formula} from RGB pixels. Resizing stays with the caller.",),
        convert_outputs=dict,
        restore_feed=restore_feed,
        convert_feed=convert_feed,
    )


def _find_image_input(model: ir.Model, name: str | None) -> tuple[ir.Value, int]:
    """Return the float input with 1 or 3 channels, and its channel axis."""
    channel_axes: dict[ir.Value, int] = {}
    for value in traversal.get_required_graph_inputs(model.graph):
        sizes = traversal.get_static_sizes(value) or []
        if len(sizes) == 4 and value.dtype and value.dtype.is_floating_point() and not value.is_graph_output():
            axes = [axis for count in (3, 1) for axis in (1, 3) if sizes[axis] == count]
            channel_axes |= {value: axes[0]} if axes else {}
    images = index_by_name(channel_axes)
    if name is None and len(images) != 1:
        problem = f"{list(images)} are images. Name one with `input`" if images else "no input is such an image"
        raise PassError(f"preprocess needs a float input of rank 4 with 1 or 3 channels: {problem}.", "no_image_input")
    image = get_named_value(images, name or next(iter(images)), "preprocess", "float image input")
    return image, channel_axes[image]
