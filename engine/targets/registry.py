"""The declaration of every target. `burnish list` imports this module, so it must not import NumPy or ONNX."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from burnish.passes import capabilities

from ..results.placement import shorten_provider_name
from .fused_operators import get_fused_operators
from .kernel_errors import load_qnn_kernel_errors

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class PackageRequirement:
    """A Python distribution that a target requires."""

    name: str
    module: str | None = None
    """The module of a plugin or compiler. None for a build of ONNX Runtime, which replaces `onnxruntime`."""
    requirements: tuple[str, ...] = ()
    """The arguments of `pip install`, if they are more than `name`."""


@dataclass(frozen=True)
class DriverRequirement:
    """A system library that a provider loads."""

    name: str
    libraries: Mapping[str, str]
    """The library's file name for each `sys.platform` that requires it."""
    install_hint: str


@dataclass(frozen=True, kw_only=True)
class Target(capabilities.TargetCapabilities):
    """One execution provider: its capabilities, its requirements and its session options."""

    is_cpu: bool = False
    computes_fp16: bool = True
    rules: str | None = None
    """The `module:attribute` path of its `SupportRuleSet`, which is imported on first use."""

    provider: str
    """ONNX Runtime's name."""
    summary: str
    package: PackageRequirement
    min_runtime_version: tuple[int, int] = (1, 24)
    """The oldest ONNX Runtime that loads the provider and reports node placement."""
    platforms: tuple[str, ...] = ("linux", "win32", "darwin")
    driver: DriverRequirement | None = None
    library_module: str | None = None
    """An optional module whose import loads the provider's libraries from a wheel."""
    required_hardware: str = ""
    emulated_on_cpu: bool = False
    """A CPU device of this provider is an emulator or a software driver."""
    emulator_options: Mapping[str, capabilities.SettingValue] = field(default_factory=dict)
    """Default provider options on the emulator only, since real hardware identifies itself."""
    emulator_chip: str = ""
    """The chip that `emulator_options` select."""

    options: Mapping[str, capabilities.SettingValue] = field(default_factory=dict)
    """Default provider options."""
    overriding_options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For a default option, the options that conflict with it. It is omitted if the recipe sets one of them."""
    precision_options: Mapping[str, Mapping[str, capabilities.SettingValue]] = field(default_factory=dict)
    """Default provider options for a model with tensors of a type, by `ir.DataType` name."""
    fp32_format_overrides: Mapping[str, str] = field(default_factory=dict)
    """The `fp32_format` under a provider option, by lower-case `option=value`. Booleans are 0 and 1."""
    fallback_target: str | None = None
    """The target that runs unsupported nodes, before the CPU."""
    required_session_options: Mapping[str, capabilities.SettingValue] = field(default_factory=dict)
    boolean_strings: tuple[str, str] = ("0", "1")
    """The values of false and true in provider options."""
    profile_option: str | None = None
    """The name template of the shape profile options, where `{}` is min, opt or max."""
    cache_options: Mapping[str, str] = field(default_factory=dict)
    """Options that enable the compilation cache, where `{}` is its directory."""
    capture_option: str | None = None
    """The option that enables graph capture and replay, such as CUDA graphs."""

    preferred_passes: tuple[str, ...] = ("fp16",)
    """The lossy passes that are usually fastest on it, best first."""
    requires_static_shapes: bool = False
    preferred_opset: int = 0
    """The default pipeline converts an older model to this opset."""

    memory_type: str = "cpu"
    """The device type of tensors in IO binding."""
    supports_context_models: bool = False
    """The provider can save compiled code as an ONNX file of `EPContext` nodes."""
    compiler: PackageRequirement | None = None
    """A compiler that works without the device."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "fused_operators", get_fused_operators(self.name))
        object.__setattr__(self, "find_unsupported_reasons", partial(_find_unsupported_reasons, self.rules))
        object.__setattr__(self, "has_fp16_kernel_bug", partial(_has_fp16_kernel_bug, self.rules, self.is_cpu))

    def with_options(self, options: Mapping[str, capabilities.SettingValue]) -> Target:
        """Return the target with the capabilities that it has under the provider `options`."""
        aliases = {"true": "1", "false": "0"}
        values = {key.lower(): str(value).lower() for key, value in options.items()}
        for key, value in values.items():
            if fp32_format := self.fp32_format_overrides.get(f"{key}={aliases.get(value, value)}"):
                return replace(self, fp32_format=fp32_format, mixed_fp32_format=fp32_format)
        return self

    @property
    def plugin_module(self) -> str | None:
        """The module that contains the provider's library. None for a built-in provider."""
        return self.package.module

    @property
    def preloads_cuda(self) -> bool:
        """ONNX Runtime finds CUDA and cuDNN from NVIDIA's wheels only after `preload_dlls`."""
        return self.package.name == "onnxruntime-gpu"

    @property
    def capabilities(self) -> capabilities.TargetCapabilities:
        return self


def load_rule_set(path: str) -> Any:
    """Import the `SupportRuleSet` at `path`, which has the form `module:attribute`."""
    return resolve_name(path)


def _find_unsupported_reasons(rules: str | None, node: ir.Node) -> list[capabilities.UnsupportedReason]:
    return list(load_rule_set(rules).check_node(node)) if rules else []


def _has_fp16_kernel_bug(rules: str | None, is_cpu: bool, node: ir.Node) -> bool:
    """An fp16 model for the CPU target must be portable, so it avoids the faulty kernels of every target."""
    paths = [target.rules for target in TARGETS.values()] if is_cpu else [rules]
    return any(load_rule_set(path).has_fp16_kernel_bug(node) for path in paths if path)


NVIDIA_DRIVER = DriverRequirement(
    "the NVIDIA driver", {"linux": "libcuda.so.1", "win32": "nvcuda.dll"}, "install it on a machine with an NVIDIA GPU"
)
_VULKAN_LOADER = DriverRequirement(
    "the Vulkan loader", {"linux": "libvulkan.so.1"}, "install the system's package (libvulkan1)"
)
_LINUX_AND_WINDOWS = ("linux", "win32")
_create_nvidia_target = partial(
    Target,
    platforms=_LINUX_AND_WINDOWS,
    driver=NVIDIA_DRIVER,
    memory_type="cuda",
    computes_bf16=True,
    preferred_passes=("fp16", "bf16"),
    fp32_format="tf32",
)
_GPU_RUNTIME = "onnxruntime-gpu[cuda,cudnn]"
_RULES = f"{__package__}.rules"
_TENSORRT_WEIGHT_ONLY = capabilities.WeightOnlySupport(form="qdq", block_size=64)
_16_BIT_QDQ = capabilities.QuantizationSupport(wide_activation_types=("uint16", "int16"))
_FEW_INT8_KERNELS = capabilities.QuantizationSupport(has_fast_kernels=False)
# TensorRT selects each output's type itself, and requires a zero point of 0.
_TENSORRT_INT8 = capabilities.QuantizationSupport(
    activation_type="int8",
    symmetric=True,
    supports_dynamic=False,
    supports_conv_transpose=True,
    quantizes_outputs=False,
    uint8_weights=None,
)

_TARGET_DEFINITIONS = (
    Target(
        name="cpu",
        weight_only=capabilities.WeightOnlySupport(prefers_symmetric=True, accuracy_level=4),
        provider="CPUExecutionProvider",
        summary="ONNX Runtime's own kernels, on any processor",
        package=PackageRequirement("onnxruntime"),
        is_cpu=True,
        preferred_passes=("int8",),
        rules=f"{_RULES}.cpu:CPU",
        quantization=replace(_16_BIT_QDQ, has_lstm_kernel=True),
        computes_fp16=False,
        # fp16 models are not deployed on CPUs, so the default target models the least accurate device.
        accumulates_fp16=True,
    ),
    _create_nvidia_target(
        name="cuda",
        provider="CUDAExecutionProvider",
        summary="NVIDIA GPUs, through cuDNN and cuBLAS",
        package=PackageRequirement("onnxruntime-gpu", requirements=(_GPU_RUNTIME,)),
        required_hardware="an NVIDIA GPU, with the CUDA and cuDNN libraries that onnxruntime-gpu was built for",
        quantization=_FEW_INT8_KERNELS,
        rules=f"{_RULES}.cuda:CUDA",
        options={"enable_cuda_graph": True},
        # TF32 has the significand of fp16, so it would defeat keeping a node in fp32 for precision.
        precision_options={"FLOAT16": {"use_tf32": False}, "BFLOAT16": {"use_tf32": False}},
        fp32_format_overrides={"use_tf32=0": "fp32", "use_tf32=1": "tf32"},
        tunable_options={"prefer_nhwc": (True,), "cudnn_conv_algo_search": ("HEURISTIC",)},
        capture_option="enable_cuda_graph",
    ),
    _create_nvidia_target(
        name="tensorrt",
        weight_only=_TENSORRT_WEIGHT_ONLY,
        provider="TensorrtExecutionProvider",
        summary="NVIDIA GPUs, through TensorRT",
        # The provider links against TensorRT 10, which is not the latest release.
        package=PackageRequirement("onnxruntime-gpu", requirements=(_GPU_RUNTIME, "tensorrt-cu13>=10,<11")),
        required_hardware="an NVIDIA GPU, with the CUDA and TensorRT libraries that onnxruntime-gpu was built for",
        accumulates_fp16=True,
        quantization=_TENSORRT_INT8,
        rules=f"{_RULES}.tensorrt:TENSORRT",
        options={"trt_cuda_graph_enable": True},
        # The network is weakly typed: no layer uses a 16-bit type without its flag, and with it any layer may.
        precision_options={"FLOAT16": {"trt_fp16_enable": True}, "BFLOAT16": {"trt_bf16_enable": True}},
        mixed_fp32_format="fp16",
        fp32_format_overrides={"trt_fp16_enable=1": "fp16", "trt_bf16_enable=1": "bf16"},
        fallback_target="cuda",
        library_module="tensorrt_libs",
        tunable_options={"trt_builder_optimization_level": (5,)},
        boolean_strings=("false", "true"),
        profile_option="trt_profile_{}_shapes",
        cache_options={"trt_engine_cache_enable": "true", "trt_engine_cache_path": "{}"},
        capture_option="trt_cuda_graph_enable",
    ),
    _create_nvidia_target(
        name="tensorrt-rtx",
        weight_only=_TENSORRT_WEIGHT_ONLY,
        provider="NvTensorRTRTXExecutionProvider",
        summary="NVIDIA RTX GPUs, through TensorRT for RTX",
        package=PackageRequirement("onnxruntime-ep-nv-tensorrt-rtx", "onnxruntime_ep_nv_tensorrt_rtx"),
        required_hardware="an RTX GPU of compute capability 8.6, 8.9, or 12.0 and up (not an A100 or H100)",
        accumulates_fp16=True,
        quantization=_TENSORRT_INT8,
        rules=f"{_RULES}.tensorrt:TENSORRT_RTX",
        options={"enable_cuda_graph": True},
        mixed_fp32_format="tf32",
        profile_option="nv_profile_{}_shapes",
        cache_options={"nv_runtime_cache_path": "{}"},
        capture_option="enable_cuda_graph",
        supports_context_models=True,
        compiler=PackageRequirement("tensorrt-rtx", "tensorrt_rtx"),
    ),
    Target(
        name="directml",
        weight_only=capabilities.WeightOnlySupport(has_block_gather=False),
        provider="DmlExecutionProvider",
        summary="any DirectX 12 GPU, on Windows",
        package=PackageRequirement("onnxruntime-directml"),
        platforms=("win32",),
        required_hardware="a GPU with DirectX 12",
        accumulates_fp16=True,
        rules=f"{_RULES}.directml:DIRECTML",
        required_session_options={"enable_mem_pattern": False, "execution_mode": "sequential"},
        tunable_options={"disable_metacommands": (True,)},
        boolean_strings=("false", "true"),
        memory_type="dml",
    ),
    Target(
        name="coreml",
        weight_only=capabilities.WeightOnlySupport(form=None),
        provider="CoreMLExecutionProvider",
        summary="Apple's GPU and Neural Engine, on macOS",
        package=PackageRequirement("onnxruntime"),
        platforms=("darwin",),
        required_hardware="macOS 14 or later",
        quantization=_FEW_INT8_KERNELS,
        rules=f"{_RULES}.coreml:COREML",
        options={"ModelFormat": "MLProgram"},
        fp32_format_overrides={"modelformat=neuralnetwork": "fp16"},
        tunable_options={"SpecializationStrategy": ("FastPrediction",)},
        cache_options={"ModelCacheDirectory": "{}"},
    ),
    Target(
        name="webgpu",
        provider="WebGpuExecutionProvider",
        summary="any GPU with Vulkan, Direct3D 12 or Metal",
        package=PackageRequirement("onnxruntime-ep-webgpu", "onnxruntime_ep_webgpu"),
        min_runtime_version=(1, 31),
        driver=_VULKAN_LOADER,
        required_hardware="a GPU with a Vulkan, Direct3D 12 or Metal driver, or the software driver of docs/targets.md",
        emulated_on_cpu=True,
        accumulates_fp16=True,
        quantization=_FEW_INT8_KERNELS,
        rules=f"{_RULES}.webgpu:WEBGPU",
        tunable_options={"preferredLayout": ("NCHW",), "storageBufferCacheMode": ("simple",)},
        capture_option="enableGraphCapture",
        memory_type="webgpu",
    ),
    Target(
        name="openvino",
        provider="OpenVINOExecutionProvider",
        summary="Intel CPUs, GPUs and NPUs",
        package=PackageRequirement("onnxruntime-ep-openvino", "onnxruntime_ep_openvino"),
        platforms=_LINUX_AND_WINDOWS,
        required_hardware="an Intel CPU, GPU or NPU",
        quantization=_16_BIT_QDQ,
        # Its GPU and NPU default to fp16 whatever the model's types. On its CPU, the probe finds no fp16 rounding.
        fp32_format="fp16",
        mixed_fp32_format="fp16",
        preferred_passes=("int8", "fp16"),
        fp32_format_overrides=dict.fromkeys(("device_type=cpu", "precision=fp32", "precision=accuracy"), "fp32"),
        boolean_strings=("false", "true"),
    ),
    Target(
        name="qnn",
        weight_only=capabilities.WeightOnlySupport(form="qdq"),
        provider="QNNExecutionProvider",
        summary="Qualcomm's Hexagon NPU",
        package=PackageRequirement("onnxruntime-qnn", "onnxruntime_qnn"),
        platforms=_LINUX_AND_WINDOWS,
        required_hardware="a Snapdragon NPU, or an x86-64 processor for Qualcomm's emulator",
        emulated_on_cpu=True,
        quantization=capabilities.QuantizationSupport(
            supports_dynamic=False,
            supports_conv_transpose=True,
            allows_float_matmul_output=False,
            wide_activation_types=("uint16",),  # Its Conv and pools reject int16.
            prefers_whole_graph=True,
            uint8_weights="per_tensor",
        ),
        rules=f"{_RULES}.qnn:QNN",
        fp32_format="fp16",
        mixed_fp32_format="fp16",
        preferred_passes=("int8", "fp16"),
        requires_static_shapes=True,
        preferred_opset=21,  # It has Gelu, LayerNormalization and 16-bit QuantizeLinear.
        fp16_kernels=load_qnn_kernel_errors(),
        # By default the provider leaves the quantization of graph inputs and outputs to the CPU.
        options={"backend_type": "htp", "offload_graph_io_quantization": False},
        # Without a chip, the emulator keeps fp32 nodes in fp32, which no Hexagon NPU does.
        emulator_options={"soc_model": 60},
        emulator_chip="Snapdragon X Elite (soc_model 60)",
        overriding_options={"backend_type": ("backend_path",), "soc_model": ("htp_arch",)},
        tunable_options={"htp_performance_mode": ("burst",), "htp_graph_finalization_optimization_mode": (3,)},
        supports_context_models=True,
    ),
)

TARGETS: Mapping[str, Target] = {target.name: target for target in _TARGET_DEFINITIONS}
CPU = TARGETS["cpu"]


def find_target(name: str) -> Target | None:
    """Look up a target by its name or its provider's name, case-insensitively."""
    key = name.strip().lower().replace("_", "-")
    for target in TARGETS.values():
        if key in (target.name, target.provider.lower(), shorten_provider_name(target.provider).lower()):
            return target
    return None
