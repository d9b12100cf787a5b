"""The conditions of the CoreML provider's Resize builder, in the MLProgram format."""

import math
from collections.abc import Iterator

import onnx_ir as ir

from burnish.passes import traversal

from .common import UnsupportedReason, UnsupportedReasons, get_ints_attribute, get_rank


def check_resize(node: ir.Node) -> UnsupportedReasons:
    if len(node.inputs) < 3:
        yield UnsupportedReason("CoreML requires opset 11 or later for Resize", "min_opset", "opset")
        return
    for feature, code in (*_find_unsupported_modes(node), *_find_unsupported_factors(node)):
        fixed_by = "fix_shapes" if code == "dynamic_shape" else None
        yield UnsupportedReason(f"CoreML does not support Resize with {feature}", code, fixed_by)


def _find_unsupported_modes(node: ir.Node) -> Iterator[tuple[str, str]]:
    attributes = node.attributes
    mode = attributes.get_string("mode", "nearest")
    transformation = attributes.get_string("coordinate_transformation_mode", "half_pixel")
    if (get_rank(node.inputs[0]) or 3) < 3:
        yield "an input of rank below 3", "min_rank"
    for name in ("antialias", "exclude_outside"):
        if attributes.get_int(name):
            yield f"`{name}`", name
    if attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        yield "`keep_aspect_ratio_policy`", "aspect_ratio"
    if mode == "nearest":
        if (attributes.get_string("nearest_mode", ""), transformation) != ("floor", "asymmetric"):
            yield "mode 'nearest', unless it rounds by 'floor' with 'asymmetric' coordinates", "nearest_mode"
    elif mode != "linear":
        yield f"mode {mode!r}", "resize_mode"
    else:
        allowed = {"half_pixel", "align_corners"}
        if traversal.get_optional_input(node, 3) is not None:
            allowed.add("asymmetric")
        if 1 not in (traversal.get_static_sizes(node.outputs[0]) or [])[-2:]:
            allowed.add("pytorch_half_pixel")
        if transformation not in allowed:
            yield f"mode 'linear' and {transformation!r} coordinates", "coordinate_mode"


def _find_unsupported_factors(node: ir.Node) -> Iterator[tuple[str, str]]:
    shape, sizes = traversal.get_static_sizes(node.inputs[0]), traversal.get_optional_input(node, 3)
    values = traversal.get_constant_array(node.inputs[2] if sizes is None else sizes)
    if shape is None or len(shape) < 3:
        return
    if sizes is None and None in shape[-2:]:
        yield "`scales` and a dynamic height or width", "dynamic_shape"
    if values is None:
        return
    axes = [axis % len(shape) for axis in get_ints_attribute(node, "axes") or range(len(shape))]
    by_axis = dict(zip(axes, values.tolist(), strict=False))
    if any(value != (1 if sizes is None else shape[axis]) for axis, value in by_axis.items() if axis < len(shape) - 2):
        yield "a change to any but the last two axes", "resize_axes"
    if sizes is None:
        pairs = [(by_axis.get(axis, 1.0), shape[axis]) for axis in (len(shape) - 2, len(shape) - 1)]
        is_upsampling = all(scale >= 1 and scale.is_integer() for scale, _ in pairs)
        if not is_upsampling and not all(_is_exact_downsampling(scale, size) for scale, size in pairs):
            yield "scales that are neither both integers nor both reciprocals of factors of the size", "resize_scales"


def _is_exact_downsampling(scale: float, size: int | None) -> bool:
    factor = round(1 / scale) if 0 < scale <= 1 else 0
    return factor > 0 and math.isclose(factor * scale, 1, rel_tol=1e-6) and (size or factor) % factor == 0
