"""Load a Transformers or timm checkpoint, and generate example inputs for it."""

import inspect
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ...support.errors import ModelError
from .. import image_metadata
from ..model_directory import CONFIG_FILE, read_json_file
from . import forward
from .errors import EXPORT_HINT
from .spec import ExportRequest, ExportSpec

DEFAULT_OPSET = 17

_TRACED_SIZE = (2, 9)
_CHECKED_SIZES = ((1, 5), (3, 16))
"""Batch and sequence sizes that differ from `_TRACED_SIZE`, at which a trace is trivially correct."""
_BASE_MODEL_OUTPUTS = frozenset({"last_hidden_state", "pooler_output"})
"""Only a model without its head returns these."""
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_values", "input_features")
_UNUSED_WEIGHTS = ("pooler.", "masked_spec_embed")
"""Checkpoints often omit these. The second is used only in training."""
_AUDIO_SAMPLES_PER_STEP = 1000


def load_network(checkpoint: Path, name: str, output_names: Collection[str]) -> tuple[Any, set[str]]:
    """Return the network in fp32, and the outputs for which the checkpoint has no weights."""
    settings = read_json_file(checkpoint / CONFIG_FILE)
    is_timm = "pretrained_cfg" in settings
    config_class = transformers.TimmWrapperConfig if is_timm else transformers.AutoConfig
    config = config_class.from_pretrained(checkpoint, trust_remote_code=False)
    # A timm config names no architecture of Transformers, whose default has no classifier head.
    default = "TimmWrapperForImageClassification" if is_timm and config.num_labels else "AutoModel"
    architecture = getattr(transformers, (config.architectures or [default])[0], transformers.AutoModel)
    if output_names and _BASE_MODEL_OUTPUTS.issuperset(output_names):
        architecture = transformers.AutoModel
    network, loading_info = architecture.from_pretrained(
        checkpoint,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := sorted(key for key in loading_info["missing_keys"] if not any(map(key.count, _UNUSED_WEIGHTS))):
        raise ModelError(f"{name} has no weights for {missing[0]}, which would be random. {EXPORT_HINT}")
    if network.main_input_name not in _MAIN_INPUTS:
        raise ModelError(f"{name} takes '{network.main_input_name}', not text, images or audio. {EXPORT_HINT}")
    has_untrained_pooler = any("pooler." in key for key in loading_info["missing_keys"])
    return network.eval(), {"pooler_output"} if has_untrained_pooler else set()


def save_tokenizer(checkpoint: Path, destination: Path) -> None:
    """Write the checkpoint's tokenizer, which is in a format such as SentencePiece's, as a tokenizer.json."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint, trust_remote_code=False)
    tokenizer.backend_tokenizer.save(str(destination))


def export_forward_pass(
    network: Any, examples: ExampleGenerator, request: ExportRequest, path: Path, untrained_outputs: Collection[str]
) -> None:
    """Export the network as one stateless graph, with the decoder's tokens as an input if it has one."""

    def generate_feed(batch_size: int, sequence_length: int) -> dict[str, Any]:
        feed = examples.generate_feed(batch_size, sequence_length)
        if network.config.is_encoder_decoder and network.can_generate():
            feed["decoder_input_ids"] = examples.generate_token_ids(batch_size, sequence_length - 2)
        return feed

    options = {"use_cache": False} if "use_cache" in examples.parameter_names else {}

    def call_network(module: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: value
            for key, value in module(**feed, **options).items()
            if isinstance(value, torch.Tensor) and key not in untrained_outputs and not key.startswith("encoder_")
        }

    feeds = [generate_feed(*size) for size in (_TRACED_SIZE, *_CHECKED_SIZES)]
    if request.spec.dynamic_axes is not None:  # A batch axis that is left static has the size 1.
        feeds.insert(0, generate_feed(1, _TRACED_SIZE[1]))
    axes = {name: {0: "batch"} for name in feeds[0]}
    for name, tensor in feeds[0].items():
        if tensor.ndim == 2:
            axes[name][1] = {"decoder_input_ids": "decoder_sequence", "input_values": "samples"}.get(name, "sequence")
    program = forward.ForwardProgram(network, call_network, feeds, axes, examples.get_metadata())
    forward.export_program(program, request, path, DEFAULT_OPSET)


class ExampleGenerator:
    """Generates seeded inputs for a Transformers network that reads text, images or audio."""

    def __init__(self, network: Any, processor_settings: Mapping[str, Any], spec: ExportSpec) -> None:
        self.parameter_names = set(inspect.signature(network.forward).parameters)
        self._network, self._config, self._settings, self._spec = network, network.config, processor_settings, spec
        self._random = torch.Generator().manual_seed(0)

    def generate_feed(self, batch_size: int, sequence_length: int) -> dict[str, Any]:
        """Return the inputs of the network, or those of its encoder if it has one."""
        feed: dict[str, Any] = {}
        main_input = self._network.main_input_name
        if "input_ids" in self.parameter_names:
            feed |= self._generate_text_inputs(batch_size, sequence_length)
        if "pixel_values" in self.parameter_names:
            feed["pixel_values"] = self._generate_floats(batch_size, *self._get_image_shape())
        if main_input == "input_values" and hasattr(self._config, "num_mel_bins"):
            feed[main_input] = self._generate_floats(batch_size, self._config.max_length, self._config.num_mel_bins)
        elif main_input == "input_values":
            feed[main_input] = self._generate_floats(batch_size, sequence_length * _AUDIO_SAMPLES_PER_STEP)
        elif main_input == "input_features":
            encoder = self._network.get_encoder()
            frame_count = self._config.max_source_positions * math.prod(encoder.conv1.stride + encoder.conv2.stride)
            feed[main_input] = self._generate_floats(batch_size, self._config.num_mel_bins, frame_count)
        return feed

    def generate_token_ids(self, batch_size: int, sequence_length: int) -> Any:
        # The lowest ids are usually special tokens, which some heads count.
        size = self._config.get_text_config().vocab_size
        return torch.randint(size // 4, size // 2, (batch_size, sequence_length), generator=self._random)

    def get_metadata(self) -> dict[str, str]:
        if "pixel_values" not in self.parameter_names or not self._settings:
            return {}
        default_shape = self._get_default_image_shape()
        value = image_metadata.serialize_processor_settings(self._settings, default_shape, self._spec.image_shape)
        return {image_metadata.METADATA_KEY: value}

    def _generate_floats(self, *shape: int) -> Any:
        return torch.randn(shape, generator=self._random)

    def _generate_text_inputs(self, batch_size: int, sequence_length: int) -> dict[str, Any]:
        # Each row is padded more than the last, so that the trace cannot leave the mask out.
        positions, rows = torch.arange(sequence_length), torch.arange(batch_size)
        mask = (positions < sequence_length - 2 * rows[:, None]).long()
        feed = {"input_ids": self.generate_token_ids(batch_size, sequence_length), "attention_mask": mask}
        eos_token_id = getattr(self._config, "eos_token_id", None)
        if isinstance(eos_token_id, int) and eos_token_id < self._config.get_text_config().vocab_size:
            feed["input_ids"][rows, mask.sum(1) - 1] = eos_token_id
        if getattr(self._config, "type_vocab_size", 0) > 1:
            feed["token_type_ids"] = mask * (positions >= sequence_length // 2)
        return {key: value for key, value in feed.items() if key in self.parameter_names}

    def _get_vision_config(self) -> Any:
        return getattr(self._config, "vision_config", getattr(self._config, "encoder", self._config))

    def _get_image_shape(self) -> tuple[int, int, int]:
        channel_count = self._settings.get("num_channels") or getattr(self._get_vision_config(), "num_channels", 3)
        return channel_count, *(self._spec.image_shape or self._get_default_image_shape())

    def _get_default_image_shape(self) -> tuple[int, int]:
        return image_metadata.get_output_size(self._settings, getattr(self._get_vision_config(), "image_size", 224))
