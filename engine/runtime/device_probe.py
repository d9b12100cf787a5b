"""Verify a provider by running small models on it. ONNX Runtime also lists providers that cannot start."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from burnish.passes import capabilities, serialization

from ..results.placement import DeviceArithmetic
from ..support.errors import TargetError
from ..targets.precision import add_precision_options
from ..targets.registry import Target
from ..targets.session_config import create_session_config
from . import capability_probe
from .ort_session import RuntimeSession, run_on_device
from .subprocess_client import RemoteCallError, get_shared_client

_PROBE_MODEL = """
<ir_version: 8, opset_import: ["" : 17]>
probe (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }
"""

_probe_results: dict[tuple[str, str], DeviceArithmetic] = {}


class DeviceProbeError(Exception):
    """The provider failed to start. The message is the provider's."""


class RuntimeVersionError(Exception):
    """The installed ONNX Runtime is older than `Target.min_runtime_version`."""


def has_provider(target: Target) -> bool:
    return target.provider in ort.get_available_providers()


def probe_device(target: Target, settings: capabilities.SessionSettings) -> str:
    """Run the probe model on `target` and return the device name."""
    if tuple(map(int, ort.__version__.split(".")[:2])) < target.min_runtime_version:
        version = ".".join(map(str, target.min_runtime_version))
        raise RuntimeVersionError(f"It needs ONNX Runtime {version} or later, not {ort.__version__}")
    config = create_session_config(target, _select_probe_settings(settings))
    model = onnx.parser.parse_model(_PROBE_MODEL).SerializeToString()
    client = get_shared_client(target)
    try:
        runtime = client.create_remote_object(RuntimeSession, model, config)
        client.call_function(RuntimeSession.run, runtime, {"x": np.ones((1, 4), np.float32)})
        name = client.call_function(RuntimeSession.get_device_name, runtime)
    except RemoteCallError as failure:
        raise DeviceProbeError(f"{failure}{client.read_log_tail()}") from None
    client.release_handle(runtime)
    return name


def probe_arithmetic(target: Target, settings: capabilities.SessionSettings) -> DeviceArithmetic:
    """Run the capability probe, once per process for each target and set of options."""
    settings = _select_probe_settings(settings)
    key = target.name, repr(settings)
    if key not in _probe_results:
        run_model = partial(_run_probe_model, target, settings)
        _probe_results[key] = capability_probe.measure_arithmetic(run_model)
    return _probe_results[key]


def _select_probe_settings(settings: capabilities.SessionSettings) -> capabilities.SessionSettings:
    """Shape profile and cache options refer to the user's model, not a probe model."""
    options = {key: value for key, value in settings.options.items() if "profile" not in key and "cache" not in key}
    return capabilities.SessionSettings(options)


def _run_probe_model(
    target: Target, settings: capabilities.SessionSettings, model: onnx.ModelProto, feed: Mapping[str, Any]
) -> Mapping[str, Any] | None:
    config = create_session_config(target, add_precision_options(target, settings, serialization.from_proto(model)))
    client = get_shared_client(target)
    try:
        return client.call_function(run_on_device, model.SerializeToString(), config, feed)
    except RemoteCallError, TargetError:  # A provider may reject a type, or crash on it.
        return None
