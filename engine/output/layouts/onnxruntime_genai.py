"""The layout of onnxruntime-genai: one decoder, its tokenizer and a genai_config.json that describes them."""

import re
from collections.abc import Sequence
from typing import Any

from ...models.model_directory import (
    GENAI_CONFIG_FILE,
    GENERATION_CONFIG_FILE,
    MODEL_FILE,
    TOKENIZER_CONFIG_FILE,
    read_json_file,
)
from ...targets.session_config import create_session_config
from ...tasks.decoder_interface import Role
from ...tasks.generation_config import read_generation_config
from .base import Layout, LayoutRequest

_PROVIDER_NAMES = {
    "cuda": "cuda",
    "directml": "dml",
    "openvino": "OpenVINO",
    "qnn": "qnn",
    "tensorrt-rtx": "NvTensorRtRtx",
    "webgpu": "webgpu",
}
_INPUT_KEYS = {Role.TOKENS: "input_ids", Role.MASK: "attention_mask", Role.POSITIONS: "position_ids"}
_SESSION_ATTRIBUTES = (
    *("intra_op_num_threads", "inter_op_num_threads", "enable_cpu_mem_arena", "enable_mem_pattern"),
    *("use_deterministic_compute", "graph_optimization_level"),
)
_SEARCH_KEYS = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_DEFAULT_CONTEXT_LENGTH = 2048


def create_genai_layout(request: LayoutRequest) -> Layout:
    bundle = request.bundle
    if len(bundle.components) > 1:
        raise request.create_error("is written only for a single decoder", "Use `layout: transformers.js`, or none.")
    if not request.target.is_cpu and request.target.name not in _PROVIDER_NAMES:
        raise request.create_error(f"has no provider for the target {request.target.name}")
    (component,) = bundle.components
    config = read_json_file(bundle.auxiliary_files.get(GENAI_CONFIG_FILE)) or _create_config(request, component)
    if not isinstance(config.get("model"), dict) or not isinstance(config["model"].get("decoder"), dict):
        raise request.create_error(f"needs `model.decoder` in {GENAI_CONFIG_FILE}", "Restore or delete that file.")
    config["model"]["decoder"] |= {"filename": MODEL_FILE, "session_options": _create_session_options(request)}
    json_files = request.create_tokenizer_files()
    # Transformers writes 1e30 for no limit, which is not an integer to the library's parser.
    json_files[TOKENIZER_CONFIG_FILE]["model_max_length"] = config["model"].get("context_length")
    models = {component: (MODEL_FILE, bundle.model)}
    return Layout(models, bundle.auxiliary_files, json_files | {GENAI_CONFIG_FILE: config})


def _create_config(request: LayoutRequest, component: str) -> dict[str, Any]:
    files, model_config = request.bundle.auxiliary_files, request.read_config()
    if not any(str(value.name).startswith("past") for value in request.bundle.model.graph.inputs):
        raise request.create_error("needs a decoder with a KV cache", "Add `task: generation`.")
    interface, generation = request.read_interface(component), read_generation_config(files)
    if unsupported := [name for name, role in interface.roles.items() if role not in _INPUT_KEYS]:
        raise request.create_error(f"cannot feed the input {unsupported[0]!r}", "Export the checkpoint with Burnish.")
    shapes = set(interface.empty_cache_shapes.values())
    if len(shapes) != 1 or len(cache_shape := shapes.pop()) != 4:
        raise request.create_error("needs caches of one shape, [batch, heads, sequence, head size]")
    logits = next(value for value in request.bundle.model.graph.outputs if value.name == interface.logits)
    settings = model_config | read_json_file(files.get(GENERATION_CONFIG_FILE))
    vocabulary_size = logits.shape[-1] if logits.shape and logits.shape.is_static(-1) else settings.get("vocab_size")
    if not generation.eos_token_ids or not vocabulary_size:
        raise request.create_error("needs `eos_token_id` and `vocab_size`", "Add them to the model's config.json.")
    context_length, head_count = generation.context_length or _DEFAULT_CONTEXT_LENGTH, cache_shape[1]
    query_head_count = settings.get("num_attention_heads") or settings.get("n_head") or head_count
    decoder = {
        "head_size": cache_shape[3],
        "hidden_size": settings.get("hidden_size") or query_head_count * cache_shape[3],
        "num_attention_heads": query_head_count,
        "num_hidden_layers": len(interface.empty_cache_shapes) // 2,
        "num_key_value_heads": head_count,
        "inputs": {_INPUT_KEYS[role]: name for name, role in interface.roles.items()}
        | _find_name_templates("past", list(interface.empty_cache_shapes), request),
        "outputs": {"logits": interface.logits} | _find_name_templates("present", interface.cache_outputs, request),
    }
    token_ids = {
        key: settings[key] if isinstance(settings.get(key), int) else generation.eos_token_ids[0]
        for key in ("bos_token_id", "pad_token_id")
    }
    # The type of an architecture would select inputs of its own, such as one combined cache tensor for gpt2.
    model = {"type": "decoder", "vocab_size": vocabulary_size, "context_length": context_length, "decoder": decoder}
    # Burnish has evaluated the model with separate past and present tensors.
    search = {"max_length": context_length, "past_present_share_buffer": False}
    return {
        "model": model | token_ids | {"eos_token_id": generation.eos_token_ids},
        "search": search | {key: settings[key] for key in _SEARCH_KEYS if settings.get(key) is not None},
    }


def _find_name_templates(prefix: str, names: Sequence[str], request: LayoutRequest) -> dict[str, str]:
    """Return entries such as `"past_key_names": "past_key_values.%d.key"`."""
    templates = {re.sub(r"\d+", "%d", name, count=1) for name in names}
    by_part = {
        match[0]: name for name in templates if (match := re.search("key|value", name.replace("key_values", "")))
    }
    if len(templates) != 2 or len(by_part) != 2:
        raise request.create_error(
            f"needs one key and one value tensor in each layer, not {', '.join(sorted(templates))}"
        )
    return {f"{prefix}_{part}_names": by_part[part] for part in ("key", "value")}


def _create_session_options(request: LayoutRequest) -> dict[str, Any]:
    config = create_session_config(request.target, request.settings)
    providers = [] if request.target.is_cpu else [{_PROVIDER_NAMES[request.target.name]: dict(config.options)}]
    attributes = {key: value for key, value in config.attributes.items() if key in _SESSION_ATTRIBUTES}
    entries = {key: value for key, value in config.config_entries.items() if key in request.settings.session}
    return {"provider_options": providers} | attributes | entries
