"""Olive's quantizers of weights and activations, as `int8`."""

from .data import record_data_reference
from .node_filters import NodeFilterKeys, import_node_filters
from .recipe_builder import RecipeBuilder
from .workflow import BOOLEAN, NO_SUCH_OPTION, STRING, WorkflowSection

_CALIBRATION_METHODS = {"minmax": "minmax", "percentile": "percentile"}


def import_quantization(default_mode: str, section: WorkflowSection, builder: RecipeBuilder) -> None:
    mode = section.read_value("quant_mode", {"type": "string", "enum": ["static", "dynamic"]}, default_mode)
    keys = NodeFilterKeys("op_types_to_exclude", "nodes_to_exclude", "op_types_to_quantize", "nodes_to_quantize")
    filters = import_node_filters(section, keys, builder)
    # The lists name nodes of the model as it is, which `cleanup` might remove.
    if section.read_value("quant_preprocess", BOOLEAN, True) and not filters:
        builder.add_pass("cleanup")
    weight_types = [_read_integer_type(section, key, ("int8", "uint8")) for key in ("precision", "weight_type")]
    weight_type = "uint8" if "uint8" in weight_types else None
    builder.add_pass(
        "int8",
        mode=mode,
        per_channel=section.read_value("per_channel", BOOLEAN, False),
        weight_type=weight_type,
        reduce_range=section.read_value("reduce_range", BOOLEAN),
        **(_import_calibration(section, builder) if mode == "static" else {}),
        **filters,
    )
    is_signed = weight_type != "uint8"
    section.omit_if_set("weight_symmetric", reason="`weight_type` decides it.", changes_model=True, unless=is_signed)
    section.omit_if_set("activation_symmetric", reason="The target decides it.", changes_model=True, unless=False)
    unsupported_keys = ("extra_options", "min_real_range", "tensor_quant_overrides")
    section.omit_if_set(*unsupported_keys, reason=NO_SUCH_OPTION, changes_model=True)


def _import_calibration(section: WorkflowSection, builder: RecipeBuilder) -> dict[str, str | None]:
    record_data_reference(section, builder, calibrates=True)
    activations = _read_integer_type(section, "activation_type", ("int8", "uint8", "int16", "uint16")) or "int8"
    method = _CALIBRATION_METHODS.get(section.read_value("calibrate_method", STRING, "MinMax").lower())
    if method is None:
        section.omit_key("calibrate_method", "`int8` uses MSE calibration instead.", changes_model=True)
    section.omit_if_set("quant_format", reason="`int8` writes QDQ.", changes_model=True, unless="QDQ")
    section.omit_if_set("prepare_qdq_config", reason=NO_SUCH_OPTION, changes_model=True, unless=True)
    section.omit_if_set("calibration_providers", reason="Burnish calibrates on the CPU.")
    return {"activation_type": activations, "calibration": method}


def _read_integer_type(section: WorkflowSection, key: str, supported: tuple[str, ...]) -> str | None:
    """Return the type under `key`, which Olive spells `uint8` or `QUInt8`."""
    name: str = section.read_value(key, STRING, "").lower().removeprefix("q")
    if name and name not in supported:
        section.omit_key(key, f"`int8` has the types {', '.join(supported)} here, not {name}.", changes_model=True)
    return name if name in supported else None
