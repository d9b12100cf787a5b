"""Assign a role to each input and output of a decoder, and check its cache against the config."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import onnx_ir as ir

from burnish.passes import traversal

from ..support.errors import ModelError
from .generation_config import GenerationConfig


class Role(Enum):
    TOKENS = auto()
    MASK = auto()
    POSITIONS = auto()
    CACHE_POSITIONS = auto()
    PAST_LENGTH = auto()
    TOKEN_TYPES = auto()
    USE_CACHE_BRANCH = auto()
    LOGITS_TO_KEEP = auto()
    ENCODER_STATES = auto()
    ENCODER_MASK = auto()


_ROLES = {
    **dict.fromkeys(("input_ids", "decoder_input_ids", "tokens"), Role.TOKENS),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), Role.MASK),
    **dict.fromkeys(("num_logits_to_keep", "logits_to_keep"), Role.LOGITS_TO_KEEP),
    "position_ids": Role.POSITIONS,
    "cache_position": Role.CACHE_POSITIONS,
    "past_sequence_length": Role.PAST_LENGTH,
    "token_type_ids": Role.TOKEN_TYPES,
    "use_cache_branch": Role.USE_CACHE_BRANCH,
    "encoder_hidden_states": Role.ENCODER_STATES,
    "encoder_attention_mask": Role.ENCODER_MASK,
}
_CACHE_PREFIX_PATTERN = re.compile(r"^(past|present)(_key_values?(?=[._]\d))?")
_CROSS_CACHE_PATTERN = re.compile("encoder|cross")
_BATCH = -1
"""In the shape of an empty cache, a negative size is that multiple of the batch size."""


@dataclass(frozen=True)
class DecoderInterface:
    component: str
    roles: Mapping[str, Role]
    """By input name. The cache inputs have none."""
    ranks: Mapping[str, int | None]
    logits: str
    empty_cache_shapes: Mapping[str, tuple[int, ...]]
    """By input name."""
    cache_keys: Mapping[str, str]
    """For each cache input and output, a key that the tensors of one layer and kind share in all components."""
    cache_outputs: tuple[str, ...]

    @cached_property
    def state_outputs(self) -> frozenset[str]:
        return frozenset(self.cache_outputs)

    @cached_property
    def step_cache_outputs(self) -> list[str]:
        """After the prefill, a merged decoder's cross-attention outputs are placeholders."""
        return [name for name in self.cache_outputs if not is_cross_cache(name)]

    def find_input(self, role: Role) -> str | None:
        return next((name for name, other in self.roles.items() if other is role), None)

    def get_empty_shape(self, name: str, batch_size: int) -> tuple[int, ...]:
        return tuple(-size * batch_size if size < 0 else size for size in self.empty_cache_shapes[name])


def is_cross_cache(name: str) -> bool:
    """Whether the cache tensor `name` depends only on the encoder's output."""
    return bool(_CROSS_CACHE_PATTERN.search(name))


def find_cache_keys(values: Iterable[ir.Value], config: GenerationConfig) -> dict[str, str]:
    """Return the key of each value that is named as a cache tensor."""
    keys = {}
    for name in (value.name or "" for value in values if value.name not in _ROLES):
        for output_template, input_template in config.cache_name_templates.items():
            patterns = (re.escape(template).replace("%d", r"(\d+)") for template in (output_template, input_template))
            if match := next(filter(None, (re.fullmatch(pattern, name) for pattern in patterns)), None):
                keys[name] = input_template.replace("%d", "".join(match.groups()))
        if _CACHE_PREFIX_PATTERN.match(key := keys.get(name, name)):
            keys[name] = _CACHE_PREFIX_PATTERN.sub("", key).lstrip("._")
    return keys


def read_decoder_interface(component: str, model: ir.Model, config: GenerationConfig, label: str) -> DecoderInterface:
    """Raise `ModelError` if `model` cannot be run step by step. `label` names it in the message."""
    inputs = {value.name or "": value for value in traversal.get_required_graph_inputs(model.graph)}
    input_keys, output_keys = find_cache_keys(inputs.values(), config), find_cache_keys(model.graph.outputs, config)
    roles = {name: _ROLES[name] for name in inputs if name in _ROLES}

    def create_error(problem: str) -> ModelError:
        return ModelError(f"{label} cannot generate tokens: {problem}. Use `task: forward`.", "not_a_decoder")

    if Role.TOKENS not in roles.values():
        raise create_error("it has no input called input_ids")
    if unknown := [name for name in inputs if name not in roles and name not in input_keys]:
        raise create_error(f"its input {unknown[0]!r} is neither a token, mask, position nor cache input")
    outputs = [value.name or "" for value in model.graph.outputs if value.name not in output_keys]
    if (logits := next((name for name in outputs if "logits" in name.lower()), None)) is None:
        raise create_error("it has no output called logits")
    shapes = {name: _infer_empty_shape(inputs[name], config, label) for name in input_keys}
    static = [name for name, shape in shapes.items() if "key" in name and len(shape) > 3 and not is_cross_cache(name)]
    if static and not any(0 in shapes[name] for name in static):
        raise create_error(f"its cache input {static[0]!r} has a fixed length, so it cannot start empty")
    for name, key in input_keys.items():
        if key not in output_keys.values() and not is_cross_cache(name):
            message = f"{label} has the cache input {name!r}, but no output that updates it. Export it again."
            raise ModelError(message, "cache_mismatch")
    _check_cache_geometry({name: inputs[name] for name in input_keys}, config, label)
    ranks = {name: None if value.shape is None else len(value.shape) for name, value in inputs.items()}
    return DecoderInterface(component, roles, ranks, logits, shapes, input_keys | output_keys, tuple(output_keys))


def _infer_empty_shape(value: ir.Value, config: GenerationConfig, label: str) -> tuple[int, ...]:
    geometry = config.cache
    dims = list(value.shape) if value.shape is not None else [ir.SymbolicDim(None)] * 4
    # By position, as [batch, heads, sequence, head size], where an axis name does not tell.
    defaults = [_BATCH, geometry.head_count, 0, geometry.head_size] if len(dims) == 4 else [_BATCH] + [0] * len(dims)

    def infer_size(dim: int | ir.SymbolicDim, default: int | None) -> int:
        if isinstance(dim, int):
            return dim
        name, size = str(dim.value or "").lower(), default
        if "batch" in name:
            size = geometry.head_count and _BATCH * geometry.head_count if "head" in name else _BATCH
        elif re.search("past|seq|len", name):
            size = 0
        if size is None:
            problem = f"The cache input {value.name!r} of {label} has the dynamic axis {dim.value!r}"
            hint = "Put the model's config.json or genai_config.json in its directory."
            raise ModelError(f"{problem}, whose size no config states. {hint}", "cache_mismatch")
        return size

    return tuple(infer_size(dim, default) for dim, default in zip(dims, defaults, strict=False))


def _check_cache_geometry(inputs: Mapping[str, ir.Value], config: GenerationConfig, label: str) -> None:
    layers = {match[0] for name in inputs if (match := re.search(r"\d+", name))}
    keys = [value for name, value in inputs.items() if re.search(r"\bkey$|key_self", name) and not is_cross_cache(name)]
    comparisons = [("layers", len(layers), config.cache.layer_count)] if keys else []
    for shape in (value.shape for value in keys if value.shape is not None and len(value.shape) == 4):
        comparisons.append(("key-value heads", _get_static_size(shape[1]), config.cache.head_count))
        comparisons.append(("channels in each head", _get_static_size(shape[3]), config.cache.head_size))
    for quantity, actual, expected in comparisons:
        if actual and expected and actual != expected:
            problem = f"The cache of {label} has {actual} {quantity}, but {config.path} states {expected}."
            raise ModelError(f"{problem} Use the config that the model was exported with.", "cache_mismatch")


def _get_static_size(dim: int | ir.SymbolicDim) -> int:
    return dim if isinstance(dim, int) else 0
