"""Export a model that generates tokens, with a KV cache, in Optimum's layout."""

import importlib
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx_ir as ir
import torch
import transformers

from ...support.errors import ModelError
from ..model_directory import DECODER_FILE, ENCODER_FILE, MODEL_FILE
from ..writer import write_model
from . import graph_edits, tracing
from .checkpoint import DEFAULT_OPSET, ExampleGenerator
from .errors import EXPORT_HINT, translate_errors
from .generation_check import verify_components
from .spec import ExportRequest, Feed

_BATCH_SIZE, _STEP_LENGTH, _PAST_LENGTH, _ENCODER_LENGTH = 2, 3, 5, 9
"""The traced sizes. An exporter would specialize a size of 0 or 1."""

_DECODER_AXES = {
    r"input_ids|position_ids|logits": {1: "sequence_length"},
    r"attention_mask": {1: "total_sequence_length"},
    r"past_key_values\..*": {2: "past_sequence_length"},
    r"present\..*": {2: "total_sequence_length"},
}
_ENCODER_AXES = {
    "input_ids": {r".*": {1: "encoder_sequence_length"}},
    "input_values": {r"input_values": {1: "num_samples"}, r".*": {1: "encoder_sequence_length"}},
}
"""By main input. Images and spectrograms have a fixed size."""
_CROSS_DECODER_AXES = {
    r"input_ids|logits": {1: "decoder_sequence_length"},
    r"encoder_attention_mask|encoder_hidden_states": {1: "encoder_sequence_length"},
    r".*\.encoder\..*": {2: "encoder_sequence_length"},
    r"past_key_values\..*": {2: "past_decoder_sequence_length"},
    r"present\..*": {2: "total_decoder_sequence_length"},
}

type _AxisNames = Mapping[str, Mapping[int, str]]
"""By a pattern for input and output names, the dynamic axes other than the batch axis."""
type _ComponentExporter = Callable[[tracing.NetworkCall, Feed, _AxisNames], ir.Model]


def export_components(network: Any, examples: ExampleGenerator, request: ExportRequest, directory: Path) -> None:
    """Write and verify the components.

    Tracing with TorchScript, as Optimum does, takes a tenth of the time of the exporter of Transformers. That one
    patches more architectures, so it takes over if a trace fails or differs from PyTorch.
    """
    _check_request(network, request)
    opset = request.spec.opset or DEFAULT_OPSET

    def export_and_verify(exporter: tracing.Exporter, opset: int) -> None:
        with translate_errors(f"{request.name} cannot be exported"), TemporaryDirectory(dir=directory) as temporary:

            def export_component(call_network: tracing.NetworkCall, feed: Feed, axis_names: _AxisNames) -> ir.Model:
                outputs = call_network(network, feed)
                wrapper = tracing.PositionalWrapper(network, call_network, list(feed), {key: key for key in outputs})
                shapes = {name: _name_axes(name, tensor, axis_names) for name, tensor in {**feed, **outputs}.items()}
                return tracing.export_graph(exporter, wrapper, feed, shapes, opset, Path(temporary))

            write_components = _write_encoder_decoder if network.config.is_encoder_decoder else _write_decoder
            write_components(network, examples, export_component, directory)
        with translate_errors(f"The export of {request.name} does not run"):
            verify_components(network, examples, request.name, directory)

    if opset <= tracing.MAX_TORCHSCRIPT_OPSET:
        try:
            export_and_verify(tracing.export_with_torchscript, opset)
            return
        except ModelError:
            if request.spec.opset and opset < tracing.MIN_DYNAMO_OPSET:
                raise
    export_and_verify(_export_with_transformers, max(opset, tracing.MIN_DYNAMO_OPSET))


def _check_request(network: Any, request: ExportRequest) -> None:
    if not network.can_generate():
        problem = f"{request.name} is a {type(network).__name__}, which does not generate tokens"
        raise ModelError(f"{problem}. Remove `task`.", "task_mismatch")
    takes_only_tokens = network.main_input_name == "input_ids" and not hasattr(network.config, "vision_config")
    if getattr(network, "_is_stateful", False) or not (network.config.is_encoder_decoder or takes_only_tokens):
        raise ModelError(f"{request.name} is not a language model with only a KV cache. {EXPORT_HINT}", "task_mismatch")
    if request.spec.outputs or request.spec.dynamic_axes is not None:
        problem = "An export with a KV cache has Optimum's outputs and axes"
        raise ModelError(f"{problem}. Remove `export.outputs` and `export.dynamic_axes`.", "invalid_export_option")


def _write_decoder(
    network: Any, examples: ExampleGenerator, export_component: _ComponentExporter, directory: Path
) -> None:
    feed = {
        "input_ids": examples.generate_token_ids(_BATCH_SIZE, _STEP_LENGTH),
        "attention_mask": torch.ones(_BATCH_SIZE, _PAST_LENGTH + _STEP_LENGTH, dtype=torch.int64),
    }
    feed["attention_mask"][0, 0] = 0  # A mask without padding could be left out of the trace.
    if "position_ids" in examples.parameter_names:
        feed["position_ids"] = torch.arange(_STEP_LENGTH).repeat(_BATCH_SIZE, 1) + _PAST_LENGTH
    feed |= _get_past(_call_decoder(network, {"input_ids": examples.generate_token_ids(_BATCH_SIZE, _PAST_LENGTH)}))
    write_model(export_component(_call_decoder, feed, _DECODER_AXES), directory / MODEL_FILE)


def _write_encoder_decoder(
    network: Any, examples: ExampleGenerator, export_component: _ComponentExporter, directory: Path
) -> None:
    encoder_feed = examples.generate_feed(_BATCH_SIZE, _ENCODER_LENGTH)
    encoder = export_component(_call_encoder, encoder_feed, _ENCODER_AXES.get(network.main_input_name, {}))
    encoder.metadata_props.update(examples.get_metadata())
    write_model(encoder, directory / ENCODER_FILE)

    feed = {"input_ids": examples.generate_token_ids(_BATCH_SIZE, _PAST_LENGTH)}
    feed["encoder_hidden_states"] = _call_encoder(network, encoder_feed)["last_hidden_state"]
    if "attention_mask" in encoder_feed:
        feed["encoder_attention_mask"] = encoder_feed["attention_mask"]
    first_step = export_component(_call_cross_decoder, feed, _CROSS_DECODER_AXES)
    feed |= _get_past(_call_cross_decoder(network, feed))
    feed["input_ids"] = examples.generate_token_ids(_BATCH_SIZE, _STEP_LENGTH)
    later_steps = export_component(_call_cross_decoder, feed, _CROSS_DECODER_AXES)
    write_model(graph_edits.merge_decoders(first_step, later_steps), directory / DECODER_FILE)


def _call_encoder(network: Any, feed: Feed) -> dict[str, Any]:
    return {"last_hidden_state": network.get_encoder()(**feed).last_hidden_state}


def _call_decoder(network: Any, feed: Feed) -> dict[str, Any]:
    cache = _create_cache(feed, "")
    inputs = {name: tensor for name, tensor in feed.items() if not name.startswith("past_key_values.")}
    return {"logits": _compute_logits(network, cache, **inputs)} | _get_present({"": cache})


def _call_cross_decoder(network: Any, feed: Feed) -> dict[str, Any]:
    caches = {prefix: _create_cache(feed, prefix) for prefix in ("decoder.", "encoder.")}
    is_first_step = not caches["encoder."].layers
    logits = _compute_logits(
        network,
        transformers.EncoderDecoderCache(*caches.values()),
        decoder_input_ids=feed["input_ids"],
        encoder_outputs=transformers.modeling_outputs.BaseModelOutput(feed["encoder_hidden_states"]),
        **({"attention_mask": feed["encoder_attention_mask"]} if "encoder_attention_mask" in feed else {}),
    )
    # The cross-attention cache does not change after the first step.
    return {"logits": logits} | _get_present(caches if is_first_step else {"decoder.": caches["decoder."]})


def _compute_logits(network: Any, cache: Any, **inputs: Any) -> Any:
    """`cache` is updated in place. Transformers is renaming its parameter."""
    parameter = "cache" if "cache" in inspect.signature(network.forward).parameters else "past_key_values"
    return network(**inputs, **{parameter: cache}, use_cache=True).logits


def _create_cache(feed: Feed, prefix: str) -> Any:
    """Every layer keeps all tokens. A sliding window is then applied by the mask alone."""
    cache, index = transformers.DynamicCache(), 0
    while f"past_key_values.{index}.{prefix}key" in feed:
        keys, values = (feed[f"past_key_values.{index}.{prefix}{part}"] for part in ("key", "value"))
        cache.update(keys, values, index)
        # `update` concatenated them with an empty tensor, which would be a copy in the graph.
        cache.layers[index].keys, cache.layers[index].values = keys, values
        index += 1
    return cache


def _get_present(caches: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"present.{index}.{prefix}{part}": tensor
        for index, layers in enumerate(zip(*(cache.layers for cache in caches.values()), strict=True))
        for prefix, layer in zip(caches, layers, strict=True)
        for part, tensor in (("key", layer.keys), ("value", layer.values))
    }


def _get_past(outputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name.replace("present", "past_key_values"): outputs[name] for name in outputs if name != "logits"}


def _name_axes(name: str, tensor: Any, axis_names: _AxisNames) -> list[int | str]:
    axes = next((axes for pattern, axes in axis_names.items() if re.fullmatch(pattern, name)), {})
    return ["batch_size", *(axes.get(index, size) for index, size in enumerate(tensor.shape) if index)]


def _export_with_transformers(
    wrapper: tracing.PositionalWrapper, example: Feed, shapes: tracing.Shapes, opset: int, directory: Path
) -> ir.Model:
    exporters = importlib.import_module("transformers.exporters.exporter_onnx")  # Takes seconds, and is seldom needed.
    config = exporters.OnnxConfig(dynamic_shapes=tracing.create_dynamic_shapes(wrapper, shapes), opset_version=opset)
    model, _ = exporters.OnnxExporter().export_program(wrapper, {"inputs": wrapper.copy_arguments(example)}, config)
    return tracing.rename_dynamo_graph(model, wrapper)
