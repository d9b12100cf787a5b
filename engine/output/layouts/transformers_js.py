"""The layout of transformers.js: components under `onnx/`, with a suffix that names their precision."""

import re
from typing import Any

import onnx_ir as ir

from burnish.passes import traversal

from ...models import model_directory
from ...models.components import DECODER, DECODER_WITH_PAST, ENCODER
from ...models.model_directory import CONFIG_FILE, GENAI_CONFIG_FILE, PREPROCESSOR_FILE, PROCESSOR_FILE
from ...models.writer import ExternalDataFormat, count_data_files
from ...tasks.decoder_interface import DecoderInterface
from .base import Layout, LayoutRequest

_CONFIG_KEY = "transformers.js_config"
_BATCH_AXIS = "batch_size"
_EXTERNAL_DATA = ExternalDataFormat("_data", max_file_bytes=2_000_000_000)
"""A browser reads each file into one ArrayBuffer, which holds less than 2 GiB."""
_CACHE_INPUT_PATTERN = re.compile(r"past_key_values\.\d+\.((decoder|encoder)\.)?(key|value)|past_(conv|recurrent).*")
_INT8_TYPES = (ir.DataType.INT8, ir.DataType.UINT8)
_INT4_TYPES = (ir.DataType.INT4, ir.DataType.UINT4)


def create_transformers_js_layout(request: LayoutRequest) -> Layout:
    bundle, config = request.bundle, request.read_config()
    if DECODER_WITH_PAST in bundle.components:
        raise request.create_error("needs a merged decoder", "Give a directory with decoder_model_merged.onnx.")
    input_names = {value.name for model in bundle.components.values() for value in model.graph.inputs}
    if "decoder_input_ids" in input_names and ENCODER not in bundle.components:
        raise request.create_error("needs a separate encoder and decoder", "Add `task: encoder_decoder`.")
    models, data_types, data_file_counts = {}, {}, {}
    for component, model in bundle.components.items():
        stem = {ENCODER: "encoder_model", DECODER: "decoder_model_merged"}.get(component, "model")
        stem = stem if ENCODER in bundle.components else "model"
        data_type = data_types[stem] = infer_data_type(model)
        file_name = stem + {"fp32": "", "q8": "_quantized"}.get(data_type, f"_{data_type}") + ".onnx"
        if any(str(value.name).startswith("past") for value in model.graph.inputs):
            model = _declare_cache_shapes(model, request.read_interface(component), request)
        elif re.search("CausalLM|LMHead", str(config.get("architectures"))):
            raise request.create_error("needs a decoder with a KV cache", "Add `task: generation`.")
        models[component] = (f"onnx/{file_name}", model)
        data_file_counts[file_name] = count_data_files(model, _EXTERNAL_DATA)
    # With these defaults, an application needs to give only the directory.
    config[_CONFIG_KEY] = {"dtype": data_types, "use_external_data_format": data_file_counts}
    json_files = {CONFIG_FILE: config} | _create_preprocessor_file(request)
    if "input_ids" in input_names:
        json_files |= request.create_tokenizer_files()
    copied_files = {name: file for name, file in bundle.auxiliary_files.items() if name != GENAI_CONFIG_FILE}
    return Layout(models, copied_files, json_files, _EXTERNAL_DATA)


def infer_data_type(model: ir.Model) -> str:
    """Return the `dtype` of transformers.js that describes the model's narrowest weights."""
    types = {tensor.dtype for _, tensor in traversal.get_large_initializers(model)}
    nodes = [node for node in traversal.iter_nodes(model.graph) if node.op_type == "MatMulNBits"]
    bit_widths = [node.attributes.get_int("bits", 4) for node in nodes] + [4] * (not types.isdisjoint(_INT4_TYPES))
    has_fp16 = any(tensor.dtype == ir.DataType.FLOAT16 for _, tensor in traversal.iter_initializers(model))
    if (bit_width := min(bit_widths, default=8)) < 8:
        return f"q{bit_width}" + "f16" * has_fp16
    if not types.isdisjoint(_INT8_TYPES):
        return "q8"
    return "fp16" if has_fp16 else "fp32"


def _declare_cache_shapes(model: ir.Model, interface: DecoderInterface, request: LayoutRequest) -> ir.Model:
    """transformers.js builds the empty cache from its declared shape, with 0 for each symbol but `batch_size`."""
    for name in interface.empty_cache_shapes:
        if not _CACHE_INPUT_PATTERN.fullmatch(name):
            raise request.create_error(f"needs cache inputs such as past_key_values.0.key, not {name!r}")
    model = model.clone()
    for value in model.graph.inputs:
        if (sizes := interface.empty_cache_shapes.get(value.name or "")) and sizes[0] == -1:
            dims = value.shape or ["past_sequence_length"] * len(sizes)
            value.shape = ir.Shape([_BATCH_AXIS, *(size or dim for size, dim in zip(sizes[1:], dims[1:], strict=True))])
    return model


def _create_preprocessor_file(request: LayoutRequest) -> dict[str, dict[str, Any]]:
    """Transformers 5 may nest the settings in processor_config.json, where transformers.js does not look for them."""
    processor = model_directory.read_json_file(request.bundle.auxiliary_files.get(PROCESSOR_FILE))
    nested_settings = processor.get("image_processor") or processor.get("feature_extractor")
    class_name = {key: processor[key] for key in ("processor_class",) if key in processor}
    return {PREPROCESSOR_FILE: class_name | nested_settings} if nested_settings else {}
