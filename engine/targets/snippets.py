"""Generate `open_model.py`, a standalone module that opens a model with the settings used to measure it."""

from collections.abc import Iterator, Mapping

from .session_config import SessionConfig
from .session_options import ENUM_CLASS_NAMES


def generate_snippet(
    config: SessionConfig,
    model_name: str,
    *,
    io_binding: bool = False,
    engine_name: str | None = None,
    components: Mapping[str, tuple[str, Mapping[str, str]]] | None = None,
) -> str:
    """Return source that defines `session` and `run(feed)`. File names are relative to the snippet.

    `components` gives the file and provider options of each other model of a bundle, which are opened as `sessions`.
    """
    parts = [
        _generate_imports(config),
        ["\ndef open_session(name, provider_options):", *(f"    {line}" for line in _generate_session_code(config))],
        _generate_calls(config, model_name, components or {}),
        _generate_run_function(config, io_binding),
        *([_generate_engine_loader(engine_name)] if engine_name else []),
    ]
    return "\n\n".join("\n".join(lines) for lines in parts) + "\n"


def _generate_imports(config: SessionConfig) -> Iterator[str]:
    if config.target.library_module:
        yield "from contextlib import suppress"
    yield "from pathlib import Path\n"
    yield "import onnxruntime as ort"
    if config.target.library_module:
        yield "\nwith suppress(ImportError):  # Loads the provider's libraries, if they were installed with pip."
        yield f"    import {config.target.library_module}"
    if config.target.plugin_module:
        yield f"import {config.target.plugin_module} as plugin"


def _generate_session_code(config: SessionConfig) -> Iterator[str]:
    provider = config.target.provider
    yield "options = ort.SessionOptions()"
    for name, value in config.attributes.items():
        expression = f"ort.{ENUM_CLASS_NAMES[name]}.{value}" if name in ENUM_CLASS_NAMES else repr(value)
        yield f"options.{name} = {expression}"
    for key, text in config.config_entries.items():
        yield f"options.add_session_config_entry({key!r}, {text!r})"
    yield "model = Path(__file__).parent / name"
    if config.target.plugin_module:
        device_type = repr(config.device_type) if config.device_type else "max(d.device.type.name for d in devices)"
        yield f"devices = [d for d in ort.get_ep_devices() if d.ep_name == {provider!r}]"
        yield f"device_type = {device_type}" + ("" if config.device_type else "  # An NPU, else a GPU, else the CPU.")
        yield f"device = [d for d in devices if d.device.type.name == device_type][{config.device_index}]"
        if config.emulator_options:
            yield 'if device_type == "CPU":  # The emulator must be told its chip.'
            yield f"    provider_options = provider_options | {dict(config.emulator_options)!r}"
        yield "options.add_provider_for_devices([device], provider_options)"
        yield "session = ort.InferenceSession(model, options, enable_fallback=False)"
    else:
        fallbacks = "".join(f", {entry!r}" for entry in config.providers[1:])
        yield f"providers = [({provider!r}, provider_options){fallbacks}]"
        yield "session = ort.InferenceSession(model, options, providers, enable_fallback=False)"
    if not config.target.is_cpu:
        yield f"assert {provider!r} in session.get_providers()"
    yield "return session"


def _generate_calls(
    config: SessionConfig, model_name: str, components: Mapping[str, tuple[str, Mapping[str, str]]]
) -> Iterator[str]:
    yield ""
    if config.target.plugin_module:
        yield "ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())"
    if config.target.preloads_cuda:
        yield "ort.preload_dlls()"
    if config.use_graph_capture:
        yield f"# The report states whether IO binding was timed with {config.target.capture_option} on. A captured"
        yield "# graph reads only the tensors bound in its first run: update those with `update_inplace`."
    yield f"session = open_session({model_name!r}, {dict(config.options)!r})"
    if components:
        yield "sessions = {  # The other components."
        yield from (
            f"    {name!r}: open_session({file!r}, {dict(options)!r})," for name, (file, options) in components.items()
        )
        yield "}"


def _generate_run_function(config: SessionConfig, io_binding: bool) -> Iterator[str]:
    yield "\ndef run(feed):"
    if not io_binding:
        yield "    return session.run(None, feed)"
        return
    device_arguments = f"{config.target.memory_type!r}, {config.memory_index}"
    yield "    # IO binding is faster only if these tensors stay on the device between runs."
    yield "    binding = session.io_binding()"
    yield "    for name, array in feed.items():"
    yield "        binding.bind_cpu_input(name, array)  # Copies to the session's own device."
    yield "    for output in session.get_outputs():"
    yield f"        binding.bind_output(output.name, {device_arguments})"
    yield "    session.run_with_iobinding(binding)"
    yield "    return binding.copy_outputs_to_cpu()"


def _generate_engine_loader(engine_name: str) -> Iterator[str]:
    yield "\ndef load_engine():"
    yield '    """Return the runtime and its engine, for use without ONNX Runtime. Burnish has not run this file."""'
    yield "    import tensorrt_rtx as trt\n"
    yield "    runtime = trt.Runtime(trt.Logger())"
    yield f"    return runtime, runtime.deserialize_cuda_engine((Path(__file__).parent / {engine_name!r}).read_bytes())"
