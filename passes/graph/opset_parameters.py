"""Remove the inputs and attributes that an operator lacks in an older opset."""

import onnx
import onnx_ir as ir

from .value_analysis import get_attribute

_FIXED_BEHAVIOR: dict[tuple[str, str], object] = {("RoiAlign", "coordinate_transformation_mode"): "output_half_pixel"}
"""Attributes whose default differs from what the operator did before it had them."""
_NEW_ATTRIBUTE_VALUES = {
    ("Pad", "mode", "wrap"): 19,
    ("Resize", "coordinate_transformation_mode", "half_pixel_symmetric"): 19,
    **{(name, "reduction", value): 18 for name in ("ScatterElements", "ScatterND") for value in ("max", "min")},
}
_IRRELEVANT_ATTRIBUTES = ("saturate", "round_mode", "stash_type")
"""They concern only types that the older schema rejects."""


class InexpressibleNode(Exception):
    """The new opset cannot express a node. The message is the reason, as a sentence without its period."""


def remove_new_parameters(node: ir.Node, source: int, version: int) -> None:
    """Remove the attributes that opset `version` lacks, provided that in opset `source` they select its behavior."""
    new_schema, old_schema = (onnx.defs.get_schema(node.op_type, opset) for opset in (source, version))
    if any(node.inputs[old_schema.max_input :]):
        raise InexpressibleNode(f"That opset has no input `{new_schema.inputs[old_schema.max_input].name}`")
    node.resize_inputs(min(len(node.inputs), old_schema.max_input))
    for name, attribute in new_schema.attributes.items():
        default = (
            ir.serde.deserialize_attribute(attribute.default_value).value if attribute.default_value.name else None
        )
        value = get_attribute(node, name, default)
        if name in old_schema.attributes:
            is_expressible = (
                not isinstance(value, str)
                or _NEW_ATTRIBUTE_VALUES.get((node.op_type, name, value), 0) <= old_schema.since_version
            )
        else:
            node.attributes.pop(name, None)
            is_expressible = (
                value == _FIXED_BEHAVIOR.get((node.op_type, name), default) or name in _IRRELEVANT_ATTRIBUTES
            )
            is_expressible |= name == "dilations" and set(value or ()) == {1}
        if not is_expressible:
            raise InexpressibleNode(f"That opset has no `{name}: {value}`")
