"""Olive's OpenVINO passes. They wrap an OpenVINO IR in ONNX, where Burnish writes plain ONNX for the same provider."""

from typing import Any

from ...targets.registry import TARGETS
from .data import record_data_reference
from .recipe_builder import RecipeBuilder
from .workflow import BOOLEAN, SHAPE_LIST, STRING, STRING_LIST, WorkflowSection

_IR_NOTE = "Burnish writes no OpenVINO IR, but plain ONNX, which the OpenVINO provider compiles on loading."
_OPENVINO = TARGETS["openvino"]
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_CACHE_REASON = "Burnish has one cache for all recipes."


def import_conversion(section: WorkflowSection, builder: RecipeBuilder) -> None:
    _select_openvino_target(builder)
    _import_shapes(section, builder, section.read_value("static", BOOLEAN, True))
    if section.read_value("compress_to_fp16", BOOLEAN, True):
        builder.add_pass("fp16")
    section.omit_if_set("model_name", "output_model", reason="The model is always written as model.onnx.")
    section.omit_if_set("example_input_func", reason="Burnish generates example inputs for a checkpoint.")


def import_optimum_conversion(section: WorkflowSection, builder: RecipeBuilder) -> None:
    _select_openvino_target(builder)
    arguments, compression = section.read_section("extra_args"), section.read_section("ov_quant_config")
    if builder.export and not builder.export.has_stated_task:
        # Optimum infers the task from the checkpoint, as Burnish's export does.
        builder.set_task(arguments.read_value("task", STRING, ""))
    else:
        arguments.omit_if_set("task", reason="The task of `input_model` is used.")
    for owner in (section, arguments):
        owner.omit_if_set("device", reason="The accelerator sets the device.")
    arguments.omit_if_set(
        "library", reason="Burnish exports with Transformers.", changes_model=True, unless="transformers"
    )
    compression.omit_if_set("trust_remote_code", reason="Hub code is never run.", unless=False)
    match compression.read_value("weight_format", STRING, "fp32"):
        case "fp16":
            builder.add_pass("fp16")
        case "int4" | "int8" as weight_format:
            builder.add_pass("int4", bits=int(weight_format[-1]))
        case weight_format if weight_format != "fp32":
            compression.omit_key("weight_format", f"Burnish has no {weight_format} weights.", changes_model=True)


def import_io_update(section: WorkflowSection, builder: RecipeBuilder) -> None:
    _import_shapes(section, builder, section.read_value("static", BOOLEAN, False))
    section.omit_if_set("reuse_cache", reason=_CACHE_REASON, unless=False)


def import_quantization(section: WorkflowSection, builder: RecipeBuilder) -> None:
    record_data_reference(section, builder, calibrates=True)
    # OpenVINO's fp16 is only a storage format for weights, which the quantizer replaces.
    builder.passes = [entry for entry in builder.passes if entry[0] != "fp16"]
    builder.add_pass("cleanup")
    builder.add_pass("int8", mode="static")
    _import_device(section, builder)
    section.omit_if_set("transform_fn", reason="The data must be in the model's own input format.")
    section.omit_if_set("model_type", "preset", "extra_configs", reason="`int8` tunes itself to the accuracy limits.")


def import_encapsulation(section: WorkflowSection, builder: RecipeBuilder) -> None:
    _import_device(section, builder)
    section.omit_if_set("ov_version", "opset_imports", "keep_ov_dynamic_dims", reason="No OpenVINO IR is written.")


def _select_openvino_target(builder: RecipeBuilder) -> None:
    """These passes make a model for OpenVINO, even if the workflow leaves its `target` at the CPU provider."""
    builder.notes.append(_IR_NOTE)
    if builder.target.is_cpu:
        builder.target = _OPENVINO


def _import_device(section: WorkflowSection, builder: RecipeBuilder) -> None:
    _select_openvino_target(builder)
    if (device := section.read_value("target_device", STRING)) and builder.target is _OPENVINO:
        builder.options.setdefault("device_type", device.upper())
    section.omit_if_set("reuse_cache", reason=_CACHE_REASON, unless=False)


def _import_shapes(section: WorkflowSection, builder: RecipeBuilder, is_static: bool) -> None:
    """The shapes are in input order. A checkpoint's inputs are told apart by their ranks."""
    shapes, names = (
        section.read_value("input_shapes", SHAPE_LIST, []),
        section.read_value("input_names", STRING_LIST, []),
    )
    if builder.export and not names:
        text_inputs = iter(_TEXT_INPUTS)
        names = [next(text_inputs, "") if len(shape) == 2 else "pixel_values" * (len(shape) == 4) for shape in shapes]
    if len(names) != len(shapes) or not all(names):
        section.omit_key("input_shapes", "The names of the inputs are unknown. Add `fix_shapes`.", changes_model=True)
        return
    sizes: dict[str, Any] = dict(zip(names, shapes, strict=True)) or (builder.export.shapes if builder.export else {})
    if is_static and sizes and ("fix_shapes", sizes) not in builder.passes:
        builder.passes.insert(0, ("fix_shapes", sizes))  # Calibration is then for the final shapes.
        if builder.export:
            builder.export.set_image_size(sizes)
