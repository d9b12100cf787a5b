"""Check whether a target is available on this machine. Only the device probe imports ONNX Runtime."""

import ctypes
import sys
from dataclasses import replace
from importlib import util

from burnish.passes import capabilities

from .. import runtime
from ..results.placement import DeviceArithmetic
from ..support.environment import get_installed_distributions, get_processor_info
from ..support.errors import TargetError
from ..targets.registry import DriverRequirement, PackageRequirement, Target
from ..targets.spec import TargetSpec

_SYSTEM_NAMES = {"linux": "Linux", "win32": "Windows", "darwin": "macOS"}
_RUNTIME_BUILDS = (
    "onnxruntime",
    "onnxruntime-directml",
    "onnxruntime-gpu",
    "onnxruntime-openvino",
    "onnxruntime-trt-rtx",
    "onnxruntime-webgpu",
)
"""Distributions that install the module `onnxruntime`, overwriting each other."""


def check_installation(target: Target) -> tuple[bool, str]:
    """Return whether the platform, driver and package are present, with install hints. No device is probed."""
    if sys.platform not in target.platforms and not target.is_cpu:
        return False, f"needs {_format_platforms(target)}"
    hints = []
    if not has_package(target.package):
        hints.append(", then ".join(format_install_command(target.package).splitlines()))
    if target.driver and not _has_driver(target.driver):
        hints.append(f"needs {target.driver.name}")
    return not hints, "; ".join(hints)


def require_target(target: Target, settings: capabilities.SessionSettings | None = None) -> str:
    """Run a probe model on `target` and return the device name. Raises `TargetError` that lists every cause."""
    if target.is_cpu:
        return get_processor_info()[0]
    causes = _find_missing_dependencies(target)
    if not causes:
        device_probe = runtime.device_probe
        try:
            return device_probe.probe_device(target, settings or capabilities.SessionSettings())
        except device_probe.RuntimeVersionError as error:
            causes = [f"{error}: {format_upgrade_command('.'.join(map(str, target.min_runtime_version)))}"]
        except device_probe.DeviceProbeError as error:
            conflict = None if device_probe.has_provider(target) else _find_package_conflict(target)
            causes = [conflict or f"It needs {target.required_hardware}. It did not start: {error}"]
    lines = [f"The target {target.name} is not available here.", *causes]
    raise TargetError(
        "\n".join([*lines, "To prepare the model for it without running on it, add --simulate."]), "target_unavailable"
    )


def probe_arithmetic(spec: TargetSpec, is_on_target: bool) -> DeviceArithmetic | None:
    """Return the answers of the capability probe, or None for the CPU or if nothing runs on the target."""
    if spec.target.is_cpu or not is_on_target:
        return None
    return runtime.device_probe.probe_arithmetic(spec.target, spec.settings)


def resolve_target(spec: TargetSpec, is_on_target: bool) -> Target:
    """Return the target with the capabilities of its device if the run uses one, and else with the declared ones."""
    target, arithmetic = spec.target, probe_arithmetic(spec, is_on_target)
    if arithmetic is None:
        return target
    is_uniform = target.mixed_fp32_format == target.fp32_format
    return replace(
        target,
        computes_fp16=arithmetic.computes_fp16,
        computes_bf16=arithmetic.computes_bf16,
        # The accumulator may vary by kernel, so the probe cannot show that every kernel uses fp32.
        accumulates_fp16=target.accumulates_fp16 or arithmetic.accumulates_fp16,
        fp32_format=arithmetic.fp32_format,
        mixed_fp32_format=arithmetic.fp32_format if is_uniform else target.mixed_fp32_format,
    )


def get_unavailable_reason(target: Target) -> str | None:
    """Return a short description of the missing requirement, or None if the probe model runs."""
    is_installed, hint = check_installation(target)
    if not is_installed:
        return hint
    try:
        require_target(target)
    except TargetError:
        return f"needs {target.required_hardware}"
    return None


def has_package(package: PackageRequirement) -> bool:
    if package.module:
        return util.find_spec(package.module) is not None
    # Every build of ONNX Runtime includes the providers of `onnxruntime`.
    return package.name == "onnxruntime" or package.name in get_installed_distributions()


def has_compiler(target: Target) -> bool:
    return target.compiler is not None and has_package(target.compiler)


def format_install_command(package: PackageRequirement) -> str:
    """Return the pip commands, one to a line, since no operator joins commands in every shell.

    They name the vendors' distributions, and not Burnish's extras: `burnish` on PyPI is another project.
    """
    requirements = " ".join(f'"{entry}"' for entry in package.requirements or [package.name])
    commands = [f"pip install {requirements}"]
    if package.module is None and (builds := _list_runtime_builds()):
        commands.insert(0, f"pip uninstall -y {' '.join(builds)}")
    return "\n".join(commands)


def format_upgrade_command(version: str) -> str:
    """Upgrade the installed build of ONNX Runtime, since `onnxruntime` would overwrite another."""
    build = max(_list_runtime_builds(), key=len, default="onnxruntime")
    return f'pip install "{build}>={version}"'


def _find_missing_dependencies(target: Target) -> list[str]:
    if sys.platform not in target.platforms:
        system, supported = _SYSTEM_NAMES.get(sys.platform, sys.platform), _format_platforms(target)
        return [f"It needs {supported}, with the package {target.package.name}, and this system is {system}."]
    causes = []
    if target.driver and not _has_driver(target.driver):
        library = target.driver.libraries[sys.platform]
        causes.append(f"It needs {target.driver.name}, and {library} is missing: {target.driver.install_hint}.")
    if not has_package(target.package):
        causes.append(f"The package {target.package.name} is missing:\n{format_install_command(target.package)}")
    return causes


def _find_package_conflict(target: Target) -> str | None:
    """Describe the conflict if another build of ONNX Runtime may have overwritten the target's."""
    builds = _list_runtime_builds()
    if target.plugin_module or len(builds) < 2:
        return None
    return (
        f"The packages {' and '.join(builds)} overwrite each other's files:\n{format_install_command(target.package)}"
    )


def _has_driver(driver: DriverRequirement) -> bool:
    try:
        return sys.platform not in driver.libraries or bool(ctypes.CDLL(driver.libraries[sys.platform]))
    except OSError:
        return False


def _list_runtime_builds() -> list[str]:
    return [name for name in _RUNTIME_BUILDS if name in get_installed_distributions()]


def _format_platforms(target: Target) -> str:
    return " or ".join(_SYSTEM_NAMES[system] for system in target.platforms)
