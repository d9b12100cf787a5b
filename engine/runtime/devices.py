"""Select a provider's device and create session options. For non-CPU targets this runs in a subprocess."""

import importlib
from contextlib import suppress
from functools import cache
from typing import Any

import onnxruntime as ort

from ..support.environment import get_default_thread_count, get_processor_info
from ..targets.session_config import SessionConfig
from ..targets.session_options import ENUM_CLASS_NAMES

_LOG_LEVEL_FATAL = 4
_LOG_LEVEL_WARNING = 2


class DeviceNotFoundError(RuntimeError):
    """The provider is installed, but has no matching device."""


def create_session_options(config: SessionConfig) -> Any:
    """Create `SessionOptions` from `config`, including the device of a plugin provider."""
    options = ort.SessionOptions()
    # The CPU provider shares the user's terminal. A subprocess's log is captured for error messages.
    options.log_severity_level = _LOG_LEVEL_FATAL if config.target.is_cpu else _LOG_LEVEL_WARNING
    ort.set_default_logger_severity(options.log_severity_level)
    for name, value in config.attributes.items():
        enum_class = getattr(ort, ENUM_CLASS_NAMES[name]) if name in ENUM_CLASS_NAMES else None
        setattr(options, name, getattr(enum_class, str(value)) if enum_class else value)
    options.intra_op_num_threads = options.intra_op_num_threads or get_default_thread_count()
    for key, text in config.config_entries.items():
        options.add_session_config_entry(key, text)
    if config.target.preloads_cuda:
        ort.preload_dlls()
    if config.target.library_module:
        with suppress(ImportError):  # The libraries may be installed system-wide.
            importlib.import_module(config.target.library_module)
    if config.target.plugin_module:
        provider_options = {**config.options, **(config.emulator_options if is_emulated(config) else {})}
        options.add_provider_for_devices([_select_plugin_device(config)], provider_options)
    return options


def is_emulated(config: SessionConfig) -> bool:
    return config.target.emulated_on_cpu and _select_plugin_device(config).device.type.name == "CPU"


def get_device_name(config: SessionConfig) -> str:
    if config.target.plugin_module:
        name = _describe_hardware(_select_plugin_device(config).device)
        return f"emulation{_describe_emulated_chip(config)} on {name}" if is_emulated(config) else name
    # The list is unordered and may be empty. By default DirectML selects the fastest GPU, and CoreML any compute unit.
    available, device_id = _list_devices(config.target.provider), config.options.get("device_id")
    selected = [device for device in available if device_id and device.ep_options.get("device_id") == device_id]
    names = " or ".join(dict.fromkeys(_describe_hardware(device.device) for device in selected or available))
    return names or f"{config.target.name} device {config.device_index}, on a host with {get_processor_info()[0]}"


def _describe_emulated_chip(config: SessionConfig) -> str:
    if config.emulator_options:
        return f" of {config.target.emulator_chip}"
    target = config.target
    keys = (
        key for default in target.emulator_options for key in (default, *target.overriding_options.get(default, ()))
    )
    return "".join(f" of {key} {config.options[key]}" for key in keys if key in config.options)


def _describe_hardware(hardware: Any) -> str:
    device_type = hardware.type.name
    if device_type == "CPU":
        return get_processor_info()[0]
    name = hardware.metadata.get("Description") or f"{hardware.vendor} {device_type}".strip()
    return f"{name} (id {hardware.vendor_id:04x}:{hardware.device_id:04x})"


def _select_plugin_device(config: SessionConfig) -> Any:
    _register_plugin(config.target.plugin_module)
    devices = _list_devices(config.target.provider)
    if not devices:
        raise DeviceNotFoundError("its provider offers no device")
    device_types = [device.device.type.name for device in devices]
    device_type = config.device_type or max(device_types)  # Alphabetical order gives NPU > GPU > CPU.
    matching_devices = [device for device in devices if device.device.type.name == device_type]
    if config.device_index >= len(matching_devices):
        raise DeviceNotFoundError(f"no {device_type} has index {config.device_index}; found {', '.join(device_types)}")
    return matching_devices[config.device_index]


def _list_devices(provider: str) -> list[Any]:
    return [device for device in ort.get_ep_devices() if device.ep_name == provider]


@cache
def _register_plugin(module_name: str) -> None:
    plugin = importlib.import_module(module_name)
    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
