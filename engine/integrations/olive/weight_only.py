"""Olive's weight-only quantizers, and `ModelBuilder`, which exports, fuses and converts in one pass."""

from typing import Any

from .data import record_data_reference
from .recipe_builder import RecipeBuilder
from .workflow import BOOLEAN, STRING, STRING_LIST, WorkflowSection

_INTEGER = {"type": "integer"}
_BLOCK_SIZES = (16, 32, 64, 128, 256)
_ACCURACY_LEVELS = ("unset", "fp32", "fp16", "bf16", "int8")
_FLOAT_PASSES = ("fp16", "bf16")
_ENCODER_DECODER_NOTE = (
    "ModelBuilder writes files for onnxruntime-genai. Burnish writes an encoder and a decoder in Optimum's layout, "
    "which that library does not load."
)

WEIGHT_ONLY_DEFAULTS: dict[str, dict[str, Any]] = {
    "autoawqquantizer": {"block_size": 128, "symmetric": False},
    "gptq": {"block_size": 128, "symmetric": False},
    "gptqquantizer": {"block_size": 128, "symmetric": False},
    "matmulnbitsquantizer": {"block_size": 32, "symmetric": True, "calibration_tokens": 0},
    "onnxblockwisertnquantization": {"block_size": 128, "symmetric": True, "calibration_tokens": 0},
    "onnxhqqquantization": {"block_size": 128, "symmetric": False, "calibration_tokens": 0},
    "onnxkquantquantization": {"block_size": 32, "symmetric": False, "calibration_tokens": 0},
    "onnxmatmul4quantizer": {"block_size": 32, "symmetric": True, "calibration_tokens": 0},
    "rtn": {"symmetric": False, "calibration_tokens": 0},
}
"""By Olive's pass name, the options of `int4` that reproduce its defaults."""


def import_weight_only(defaults: dict[str, Any], section: WorkflowSection, builder: RecipeBuilder) -> None:
    # `int4` samples its own calibration text, so the data does not have to carry over.
    record_data_reference(section, builder, calibrates=False)
    bits = section.read_value("bits", _INTEGER, section.read_value("w_bit", _INTEGER, 4))
    if bits not in (4, 8):
        section.omit_key("bits", "`int4` has 4 and 8 bits.", changes_model=True)
        bits = 4
    _add_int4_pass(builder, defaults | {"bits": bits} | _read_block_options(section, ""))
    section.omit_if_set("axis", reason="`int4` forms blocks along the input axis.", changes_model=True, unless=0)


def import_qdq_conversion(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if (options := builder.find_pass_options("int4")) is None:
        section.omit_section("Only `int4` writes this form, and no earlier pass became `int4`.", changes_model=True)
        return
    options["form"] = "qdq"
    section.omit_if_set("use_int4", "use_signed_int", reason="`int4` writes the types that the target takes.")


def import_model_builder(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if builder.export is None:
        section.omit_section("Burnish builds such a model only from a checkpoint.", changes_model=True)
        return
    builder.task = builder.task or ("encoder_decoder" if builder.export.is_speech_recognizer else "generation")
    if builder.task == "generation":
        builder.layout = "onnxruntime-genai"
    else:
        builder.notes.append(_ENCODER_DECODER_NOTE)
    builder.add_pass("cleanup")
    builder.add_pass("fuse")
    precision = section.read_value("precision", STRING, "fp32").lower()
    if precision == "int4":
        form = "qdq" if section.read_value("use_qdq", BOOLEAN, False) else None
        options = {"bits": 4, "block_size": 32, "symmetric": True, "calibration_tokens": 0, "form": form}
        _add_int4_pass(builder, options | _read_block_options(section, "int4_"))
        is_fp32 = builder.target.is_cpu or section.read_value("use_webgpu_fp32", BOOLEAN, False)
        precision = "fp32" if is_fp32 else "bf16" if section.read_value("use_cuda_bf16", BOOLEAN, False) else "fp16"
    if precision in _FLOAT_PASSES:
        builder.add_pass(precision, keep_io_types=False)
    elif precision != "fp32":
        section.omit_key("precision", f"Burnish has no {precision} form of this model.", changes_model=True)
    section.omit_if_set("metadata_only", reason="Burnish writes a whole model.", changes_model=True, unless=False)
    section.omit_if_set("search", reason="Set the decoding options in genai_config.json.")


def _read_block_options(section: WorkflowSection, prefix: str) -> dict[str, Any]:
    options: dict[str, Any] = {"keep_nodes": section.read_value(f"{prefix}nodes_to_exclude", STRING_LIST)}
    for key in (f"{prefix}block_size", "group_size", "q_group_size"):
        if (size := section.read_value(key, _INTEGER)) in _BLOCK_SIZES:
            options["block_size"] = size
        elif size is not None:
            section.omit_key(key, f"`int4` has the block sizes {_BLOCK_SIZES}.", changes_model=True)
    for key in (f"{prefix}is_symmetric", "sym"):
        options["symmetric"] = section.read_value(key, BOOLEAN, options.get("symmetric"))
    level = section.read_value(f"{prefix}accuracy_level", {"type": ["integer", "string"]})
    options["accuracy_level"] = _ACCURACY_LEVELS.index(level) if level in _ACCURACY_LEVELS else level
    return {key: value for key, value in options.items() if value is not None}


def _add_int4_pass(builder: RecipeBuilder, options: dict[str, Any]) -> None:
    """Olive quantizes only MatMul weights. `int4` needs them in fp32, so it goes before a conversion to fp16."""
    conversions = [builder.passes.pop()] if builder.passes and builder.passes[-1][0] in _FLOAT_PASSES else []
    builder.add_pass("int4", **options, embeddings=False)
    builder.passes += conversions
