"""The settings of generation, from config.json, generation_config.json and genai_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..models.model_directory import CONFIG_FILE, GENAI_CONFIG_FILE, GENERATION_CONFIG_FILE, read_json_file
from ..support.errors import ModelError

_CONTEXT_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "n_positions", "context_length")
_LAYER_COUNT_KEYS = ("decoder_layers", "num_decoder_layers", "num_hidden_layers", "num_layers", "n_layer")
_HEAD_COUNT_KEYS = ("decoder_attention_heads", "num_attention_heads", "num_heads", "n_head")
_HEAD_SIZE_KEYS = ("head_size", "head_dim", "d_kv")
_HIDDEN_SIZE_KEYS = ("hidden_size", "d_model", "n_embd")
_MAX_TOKEN_ID = 2**31 - 1


@dataclass(frozen=True)
class CacheGeometry:
    """The sizes of the KV cache that the config states. None where it does not."""

    layer_count: int | None = None
    head_count: int | None = None
    head_size: int | None = None


@dataclass(frozen=True)
class GenerationConfig:
    path: Path | None = None
    """The file that states `cache`."""
    cache: CacheGeometry = CacheGeometry()
    cache_name_templates: Mapping[str, str] = field(default_factory=dict)
    """For each name template of a cache output, such as `present.%d.key`, that of its input."""
    context_length: int | None = None
    eos_token_ids: tuple[int, ...] = ()
    start_token_ids: tuple[int | None, ...] = ()
    """The prompt of an encoder-decoder's decoder. None stands for the language that the model detects."""
    language_token_ids: tuple[int, ...] = ()
    suppressed_token_ids: tuple[int, ...] = ()
    begin_suppressed_token_ids: tuple[int, ...] = ()
    """Also suppressed, for the first generated token only."""


def read_generation_config(files: Mapping[str, Path]) -> GenerationConfig:
    """`files` are a bundle's auxiliary files."""
    names = (CONFIG_FILE, GENERATION_CONFIG_FILE, GENAI_CONFIG_FILE)
    config, generation, genai = (read_json_file(files.get(name)) for name in names)
    try:
        genai_model = genai.get("model", {})
        genai_decoder = genai_model.get("decoder", {})
        decoder = config.get("text_config") or config.get("decoder") or {}
        sections = (config, decoder, generation, genai_model, genai_decoder)
        settings = {key: value for section in sections for key, value in section.items() if value is not None}
        single_tokens = [ids[0] for ids in settings.get("bad_words_ids", ()) if len(ids) == 1]
        return GenerationConfig(
            path=files.get(GENAI_CONFIG_FILE) or files.get(CONFIG_FILE),
            cache=_read_cache_geometry(genai_decoder or decoder or config),
            cache_name_templates=_read_name_templates(genai_decoder),
            context_length=_get_size(settings, *_CONTEXT_LENGTH_KEYS),
            eos_token_ids=_to_token_ids(settings.get("eos_token_id", ())),
            start_token_ids=_read_start_tokens(settings),
            language_token_ids=_to_token_ids(list(settings.get("lang_to_id", {}).values())),
            suppressed_token_ids=_to_token_ids([*settings.get("suppress_tokens", ()), *single_tokens]),
            begin_suppressed_token_ids=_to_token_ids(settings.get("begin_suppress_tokens", ())),
        )
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        paths = " or ".join(str(files[name]) for name in names if name in files)
        message = f"{paths} has an invalid generation setting ({error}). Download or save it again."
        raise ModelError(message, "invalid_config") from error


def _get_size(settings: Mapping[str, Any], *keys: str) -> int | None:
    return next((size for key in keys if isinstance(size := settings.get(key), int) and size > 0), None)


def _to_token_ids(value: Any) -> tuple[int, ...]:
    """Some configs write -1 for no token."""
    token_ids = (value,) if isinstance(value, int) else tuple(map(int, value))
    if max(token_ids, default=0) > _MAX_TOKEN_ID:
        raise ValueError(f"the token id {max(token_ids)} exceeds {_MAX_TOKEN_ID}")
    return tuple(token for token in token_ids if token >= 0)


def _read_cache_geometry(settings: Mapping[str, Any]) -> CacheGeometry:
    layer_count, query_head_count = _get_size(settings, *_LAYER_COUNT_KEYS), _get_size(settings, *_HEAD_COUNT_KEYS)
    # With these, the cache differs between layers, or between keys and values, or depends on the exporter.
    if any(settings.get(key) for key in ("qk_rope_head_dim", "global_head_dim", "num_kv_shared_layers", "multi_query")):
        return CacheGeometry()
    hidden_size = _get_size(settings, *_HIDDEN_SIZE_KEYS)
    derived_head_size = hidden_size // query_head_count if hidden_size and query_head_count else None
    return CacheGeometry(
        layer_count,
        _get_size(settings, "num_key_value_heads", "num_kv_heads") or query_head_count,
        _get_size(settings, *_HEAD_SIZE_KEYS) or derived_head_size,
    )


def _read_name_templates(decoder: Mapping[str, Any]) -> dict[str, str]:
    inputs, outputs = decoder.get("inputs", {}), decoder.get("outputs", {})
    keys = ((key, key.replace("present", "past")) for key in outputs if "present" in key)
    return {str(outputs[output]): str(inputs[input_key]) for output, input_key in keys if input_key in inputs}


def _read_start_tokens(settings: Mapping[str, Any]) -> tuple[int | None, ...]:
    start = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    if start is None:
        return ()
    forced = [token for _, token in sorted(settings.get("forced_decoder_ids", ()))]
    if "lang_to_id" in settings and settings.get("is_multilingual", True):  # Whisper.
        language = str(settings.get("language", ""))
        language_token = settings["lang_to_id"].get(language) or settings["lang_to_id"].get(f"<|{language}|>")
        task_token = settings["task_to_id"][settings.get("task", "transcribe")]
        forced = [language_token, task_token]
    forced += [settings[key] for key in ("forced_bos_token_id", "no_timestamps_token_id") if key in settings]
    tokens: list[int | None] = []
    for token in (start, *dict.fromkeys(forced)):
        tokens += [None] * ("lang_to_id" in settings) if token is None else _to_token_ids([token])
    return tuple(tokens)
