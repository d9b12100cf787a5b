"""Choose the task of a bundle, from the recipe or from the inputs and outputs of its components."""

from collections.abc import Mapping
from dataclasses import replace

from burnish.passes import traversal

from ..data.synthetic.input_dataflow import infer_max_sequence_length
from ..models.bundle import ModelBundle
from ..models.components import DECODER, DECODER_WITH_PAST, DEFAULT_COMPONENT, ENCODER, create_missing_component_error
from ..models.model_directory import GENAI_CONFIG_FILE
from ..support.errors import ModelError, RecipeError
from .base import Task, TaskName
from .decoder import Decoder
from .decoder_interface import DecoderInterface, Role, find_cache_keys, is_cross_cache, read_decoder_interface
from .forward import ForwardTask
from .generation import EncoderInterface, GenerationTask
from .generation_config import GenerationConfig, read_generation_config
from .streaming import StreamingTask, create_streaming_task, find_state_pairs

DEFAULT_MAX_NEW_TOKENS = {"generation": 32, "encoder_decoder": 128}


def create_task(
    bundle: ModelBundle, name: TaskName | None, state: Mapping[str, str], max_new_tokens: int | None, label: str
) -> Task:
    """Return the task `name`, by default the one that `bundle` shows. `label` names the model in errors."""
    if state and name not in (None, "streaming"):
        raise RecipeError(f"`state` belongs to `task: streaming`, not to `task: {name}`. Remove one.", "invalid_state")
    name = "streaming" if state else name
    if name in DEFAULT_MAX_NEW_TOKENS or (name is None and len(bundle.components) > 1):
        if name == "encoder_decoder" and ENCODER not in bundle.components:
            raise create_missing_component_error(label, ENCODER)
        return create_generation_task(bundle, max_new_tokens, label)
    if len(bundle.components) > 1:
        message = f"`task: {name}` runs one file, and {label} has several components. Remove `task`, or name a file."
        raise RecipeError(message, "task_mismatch")
    ((component, model),) = bundle.components.items()
    if name == "streaming":
        return create_streaming_task(component, model, state or find_state_pairs(model))
    has_cache = GENAI_CONFIG_FILE in bundle.auxiliary_files or find_cache_keys(model.graph.inputs, GenerationConfig())
    if name is None and has_cache:
        try:
            return create_generation_task(bundle, max_new_tokens, label)
        except ModelError as error:
            # A single file may be one component of a model, which is still of use as a forward pass.
            if error.code != "not_a_decoder" and (bundle.file_names or error.code != "missing_component"):
                raise
    if name is None and (state := find_state_pairs(model)):
        return create_streaming_task(component, model, state)
    return ForwardTask(component)


def list_state_inputs(task: Task) -> list[str]:
    """Return the inputs of the input component that `task` feeds from earlier outputs."""
    if isinstance(task, GenerationTask) and task.encoder is None:
        return list(task.decoder.step.empty_cache_shapes)
    return list(task.state_pairs) if isinstance(task, StreamingTask) else []


def create_generation_task(bundle: ModelBundle, max_new_tokens: int | None, label: str) -> GenerationTask:
    config, models = read_generation_config(bundle.auxiliary_files), bundle.components

    def read_interface(component: str) -> DecoderInterface:
        description = label if len(models) == 1 else f"the {component} of {label}"
        return read_decoder_interface(component, models[component], config, description)

    prefill = read_interface(DECODER if DECODER in models else DEFAULT_COMPONENT)
    step = read_interface(DECODER_WITH_PAST) if DECODER_WITH_PAST in models else prefill
    encoder = _read_encoder_interface(bundle, config, label) if ENCODER in models else None
    if encoder is None and (Role.ENCODER_STATES in prefill.roles.values() or any(map(is_cross_cache, step.cache_keys))):
        raise create_missing_component_error(label, ENCODER)
    produced_keys = {
        *map(prefill.cache_keys.get, prefill.cache_outputs),
        *(encoder.cache_keys.values() if encoder else ()),
    }
    if missing := [name for name in step.empty_cache_shapes if step.cache_keys[name] not in produced_keys]:
        message = f"No component of {label} computes the first value of the cache input {missing[0]!r}."
        raise ModelError(f"{message} Use components from one export.", "cache_mismatch")
    context_length = config.context_length or (None if encoder else infer_max_sequence_length(models[step.component]))
    token_count = max_new_tokens or DEFAULT_MAX_NEW_TOKENS["encoder_decoder" if encoder else "generation"]
    if context_length:
        prompt_length = len(config.start_token_ids) if encoder else 1 if max_new_tokens else context_length // 2
        token_count = min(token_count, context_length - prompt_length)
    return GenerationTask(
        Decoder(prefill, step),
        encoder,
        replace(config, context_length=context_length),
        token_count,
        prefill.find_input(Role.TOKENS) or "",
        (None if encoder else prefill.find_input(Role.MASK)) or "attention_mask",
    )


def _read_encoder_interface(bundle: ModelBundle, config: GenerationConfig, label: str) -> EncoderInterface:
    if not config.start_token_ids:
        problem = f"{label} has no config.json or generation_config.json that states `decoder_start_token_id`."
        raise ModelError(f"{problem} Copy them from the model's repository.", "missing_config")
    graph = bundle.components[ENCODER].graph
    cache_keys = find_cache_keys(graph.outputs, config)
    outputs = [value for value in graph.outputs if value.name not in cache_keys]
    inputs = bundle.components[DECODER].graph.inputs
    states = next((value for value in outputs if "hidden_state" in (value.name or "")), (outputs or graph.outputs)[0])
    for value in (value for value in inputs if value.name == "encoder_hidden_states"):
        provided, expected = ((traversal.get_static_sizes(each) or [None])[-1] for each in (states, value))
        if provided and expected and provided != expected:
            problem = f"The encoder of {label} gives {provided} channels, but its decoder takes {expected}."
            raise ModelError(f"{problem} Use components from one export.", "component_mismatch")
    return EncoderInterface(ENCODER, states.name or "", cache_keys)
