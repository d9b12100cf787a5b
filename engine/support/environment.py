"""The software and the machine that a run used."""

import functools
import os
import platform
import sys
from pathlib import Path

_REPORTED_PACKAGES = ("onnx", "onnx-ir", "numpy")


def get_burnish_version() -> str:
    return get_installed_distributions().get("burnish", "unknown")


@functools.cache
def get_installed_distributions() -> dict[str, str]:
    """Return versions by name, from the `.dist-info` directories. Parsing their metadata is 50 times slower."""
    versions: dict[str, str] = {}
    for directory in sys.path:
        if directory and os.path.isdir(directory):  # noqa: PTH112
            for entry in os.listdir(directory):  # noqa: PTH208
                if entry.endswith(".dist-info"):
                    name, _, version = entry.removesuffix(".dist-info").partition("-")
                    versions.setdefault(name.lower().replace("_", "-"), version)
    return versions


def describe_environment() -> dict[str, str]:
    versions = get_installed_distributions()
    runtimes = [name for name in sorted(versions) if name.startswith(("onnxruntime", "tensorrt-rtx"))]
    return {
        "burnish": get_burnish_version(),
        **{name: versions[name] for name in (*runtimes, *_REPORTED_PACKAGES) if name in versions},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": f"{get_processor_info()[0]}, {count_usable_cores()} cores",
    }


@functools.cache
def get_processor_info() -> tuple[str, str]:
    """The processor's name, and its instruction sets where the system lists them. They decide which kernels run."""
    cpu_info = {}
    if sys.platform == "linux":
        first_block = Path("/proc/cpuinfo").read_text(encoding="utf-8").partition("\n\n")[0]
        entries = (line.partition(":") for line in first_block.splitlines())
        cpu_info = {key.strip(): value.strip() for key, _, value in entries}
    name = cpu_info.get("model name") or platform.processor() or platform.machine()
    return name, cpu_info.get("flags") or cpu_info.get("Features") or ""


def count_usable_cores() -> int:
    return os.process_cpu_count() or 1


def get_default_thread_count() -> int:
    """Return `intra_op_num_threads` for a session that sets none, where 0 selects ONNX Runtime's default.

    That default ignores the CPU affinity of the process, and so oversubscribes a container's cpuset.
    """
    return 0 if count_usable_cores() == os.cpu_count() else count_usable_cores()


def get_machine_id() -> str:
    """Return an identifier that differs between machines whose latencies are not comparable."""
    return f"{platform.node()}/{count_usable_cores()}"
