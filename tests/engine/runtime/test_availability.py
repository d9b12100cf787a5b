import sys
from dataclasses import replace

import onnxruntime as ort
import pytest

from burnish.engine.runtime import availability
from burnish.engine.runtime.availability import check_installation, require_target
from burnish.engine.support.environment import get_processor_info
from burnish.engine.support.errors import TargetError
from burnish.engine.targets.registry import CPU, TARGETS, DriverRequirement, PackageRequirement
from burnish.passes.capabilities import SessionSettings
from support.errors import raises_code
from support.targets import WEBGPU, needs_webgpu

NO_DRIVER = DriverRequirement("the test driver", {sys.platform: "no-such-library"}, "install it")


def get_error_message(target, settings=None):
    with raises_code("target_unavailable", TargetError, match="--simulate") as caught:
        require_target(target, settings)
    assert caught.value.exit_code == 3
    return str(caught.value)


def test_cpu_is_always_available():
    assert check_installation(CPU) == (True, "")
    assert require_target(CPU) == get_processor_info()[0]


def test_another_system_is_named():
    target = TARGETS["coreml" if sys.platform != "darwin" else "directml"]
    system = "macOS" if sys.platform != "darwin" else "Windows"
    assert check_installation(target) == (False, f"needs {system}")
    assert f"It needs {system}" in get_error_message(target)


def test_a_missing_driver_and_package_are_named_together():
    target = replace(WEBGPU, driver=NO_DRIVER, package=PackageRequirement("absent-plugin", "absent_plugin"))
    assert check_installation(target) == (False, 'pip install "absent-plugin"; needs the test driver')
    message = get_error_message(target)
    assert "no-such-library is missing" in message
    assert 'absent-plugin is missing:\npip install "absent-plugin"' in message


def test_a_runtime_that_is_too_old_is_named():
    target = replace(WEBGPU, driver=None, package=CPU.package, min_runtime_version=(1, 999))
    assert 'pip install "onnxruntime>=1.999"' in get_error_message(target)


@pytest.mark.skipif("CUDAExecutionProvider" in ort.get_available_providers(), reason="needs a build without CUDA")
class TestBuildWithoutTheProvider:
    target = replace(TARGETS["cuda"], driver=None, platforms=(sys.platform,))

    def test_it_is_an_error_and_not_the_cpu(self):
        assert "could not start its provider" in get_error_message(replace(self.target, package=CPU.package))

    def test_conflicting_wheels_are_named(self, monkeypatch):
        monkeypatch.setattr(availability, "get_installed_distributions", lambda: {"onnxruntime", "onnxruntime-gpu"})
        message = get_error_message(self.target)
        assert "onnxruntime and onnxruntime-gpu overwrite each other" in message
        assert 'pip uninstall -y onnxruntime onnxruntime-gpu\npip install "onnxruntime-gpu[cuda,cudnn]"' in message

    def test_an_upgrade_keeps_the_installed_build(self, monkeypatch):
        monkeypatch.setattr(availability, "get_installed_distributions", lambda: {"onnxruntime-gpu"})
        message = get_error_message(replace(self.target, min_runtime_version=(1, 999)))
        assert 'pip install "onnxruntime-gpu>=1.999"' in message


@needs_webgpu
def test_a_plugin_is_registered_and_names_its_device():
    assert check_installation(WEBGPU) == (True, "")
    assert require_target(WEBGPU).startswith("emulation on") or "(id " in require_target(WEBGPU)
    assert "index 7" in get_error_message(WEBGPU, SessionSettings({"device_id": 7}))
