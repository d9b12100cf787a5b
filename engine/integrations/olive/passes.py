"""Import the Olive passes that have an equivalent. Where defaults differ, Olive's are made explicit."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ...targets.registry import find_target
from . import openvino, weight_only
from .data import record_data_reference
from .node_filters import NodeFilterKeys, import_node_filters
from .quantization import import_quantization
from .recipe_builder import RecipeBuilder
from .surgeries import import_surgeries
from .target import import_provider, import_provider_options, import_session_attribute, import_session_config
from .workflow import BOOLEAN, NO_SUCH_OPTION, SHAPE_LIST, SIZE_LIST, STRING, STRING_LIST, WorkflowSection

_OPSET_SCHEMA = {"type": "integer", "minimum": 7}
_OLIVE_EXPORT_OPSET = 20
_SESSION_LISTS = {
    "execution_mode_list": "execution_mode",
    "opt_level_list": "graph_optimization_level",
    "intra_thread_num_list": "intra_op_num_threads",
    "inter_thread_num_list": "inter_op_num_threads",
}
_PROVIDER_FLAGS = {
    "enable_cuda_graph": ("CUDAExecutionProvider", (False, True)),
    "trt_fp16_enable": ("TensorrtExecutionProvider", (True,)),
}
"""For each tuning option, the one provider that Olive applies it to, and the values that it forwards."""
_FUSION_SWITCHES = {
    "enable_attention": ("attention",),
    "enable_gelu": ("gelu",),
    "enable_group_norm": ("group_norm",),
    "enable_layer_norm": ("layer_norm", "rms_norm"),
    "enable_packed_qkv": ("packed_projections",),
    "enable_rotary_embeddings": ("rotary",),
    "enable_skip_layer_norm": ("skip_norm",),
}
"""The options of `fuse` that each of OrtTransformersOptimization's `optimization_options` switches."""
_EXTERNAL_DATA_KEYS = ("all_tensors_to_one_file", "external_data_name", "size_threshold", "convert_attribute")
_OWN_SHAPE_INFERENCE = "Burnish has its own shape inference."


def import_passes(workflow: WorkflowSection, builder: RecipeBuilder) -> None:
    has_search = workflow.has_type("search_strategy", dict) or workflow.read_value("search_strategy", BOOLEAN, False)
    pass_sections = workflow.read_section("passes")
    for name in list(pass_sections.entries):
        alternatives = pass_sections.read_sections(name, nested="config")
        for other in alternatives[1:]:
            other.omit_section("Of a list of alternatives, only the first is taken.", changes_model=has_search)
        if alternatives:
            _import_pass(alternatives[0], builder)
    if has_search:
        # Of the supported passes, only the quantizers have a default search space.
        quantizes = any(name == "int8" for name, _ in builder.passes)
        workflow.omit_key("search_strategy", "Use `burnish optimize` to search.", changes_model=quantizes)


def _import_pass(section: WorkflowSection, builder: RecipeBuilder) -> None:
    kind = section.require_value("type", STRING)
    if kind.lower() not in _PASS_IMPORTERS:
        section.omit_section(f"Burnish has no match for {kind}.", changes_model=True)
        return
    section.is_searchable = True
    _PASS_IMPORTERS[kind.lower()](section, builder)
    layout_reason = "Burnish writes model.onnx.data only for a model that needs it."
    section.omit_if_set("save_as_external_data", reason=layout_reason, unless=False)
    section.omit_if_set(*_EXTERNAL_DATA_KEYS, reason=layout_reason)
    section.omit_if_set("host", "evaluator", reason="One host and one set of limits serve all passes.")
    section.omit_if_set("user_script", "script_dir", reason="Burnish does not run Olive's scripts.")


def _import_conversion(section: WorkflowSection, builder: RecipeBuilder) -> None:
    dynamic = section.read_value("dynamic", BOOLEAN, True)
    if builder.export and (fixed := builder.export.fixed_axes if dynamic else builder.export.shapes):
        builder.add_pass("fix_shapes", **fixed)
    elif not dynamic and "dynamic_axes" in builder.export_options:
        builder.export_options["dynamic_axes"] = {}
    elif not dynamic:
        section.omit_key("dynamic", "No `io_config` gives the shapes. Add a `fix_shapes` pass.", changes_model=True)
    builder.add_pass("opset", version=section.read_value("target_opset", _OPSET_SCHEMA, _OLIVE_EXPORT_OPSET))
    section.omit_if_set("torch_dtype", reason="Exports are fp32. Add `fp16`.", changes_model=True, unless="float32")
    section.omit_if_set("device", reason="Burnish exports on the CPU.", unless="cpu")
    exporter_keys = ("use_dynamo_exporter", "optimize", "parallel_jobs", "save_metadata_for_token_generation")
    section.omit_if_set(*exporter_keys, reason="Burnish exports in its own way.", unless=False)


def _import_opset(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if version := section.read_value("target_opset", _OPSET_SCHEMA):
        builder.add_pass("opset", version=version)
    else:
        section.omit_section("With no `target_opset`, Olive takes the newest there is. Name one.", changes_model=True)


def _import_fixed_shapes(section: WorkflowSection, builder: RecipeBuilder) -> None:
    axes = builder.export.axis_names if builder.export else {}
    sizes: dict[str, Any] = {}
    key_pairs = (("dim_param", "dim_value", SIZE_LIST), ("input_name", "input_shape", SHAPE_LIST))
    for names_key, sizes_key, schema in key_pairs:
        names, values = section.read_value(names_key, STRING_LIST, []), section.read_value(sizes_key, schema, [])
        if len(names) != len(values):
            raise section.create_error(f"`{names_key}` and `{sizes_key}` must be of one length")
        sizes |= {axes.get(name, name): value for name, value in zip(names, values, strict=True)}
    if not sizes:
        raise section.create_error("give `dim_param` with `dim_value`, or `input_name` with `input_shape`")
    builder.add_pass("fix_shapes", **sizes)


def _import_peephole(section: WorkflowSection, builder: RecipeBuilder) -> None:
    switches = ("onnxscript_optimize", "onnxoptimizer_optimize", "fuse_reshape_operations")
    disabled_keys = [key for key in switches if not section.read_value(key, BOOLEAN, True)]
    if section.read_value("cast_chain_elimination", BOOLEAN, False):
        section.omit_key("cast_chain_elimination", "`cleanup` removes only lossless casts.", changes_model=True)
    section.omit_if_set("fix_com_microsoft_opset", reason=NO_SUCH_OPTION, changes_model=True, unless=False)
    if len(disabled_keys) < len(switches):
        builder.add_pass("cleanup")
        section.omit_if_set(*disabled_keys, reason="`cleanup` has rules of its own, all exact. See its `skip`.")


def _import_preprocess(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if not section.read_value("skip_optimization", BOOLEAN, False):
        builder.add_pass("cleanup")
    section.omit_if_set("skip_onnx_shape", "skip_symbolic_shape", reason=_OWN_SHAPE_INFERENCE)


def _import_fp16(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if section.has_type("keep_io_types", list):
        section.omit_key("keep_io_types", "All inputs and outputs stay in fp32, not only these.", changes_model=True)
    keep_io = section.has_type("keep_io_types", list) or section.read_value("keep_io_types", BOOLEAN, False)
    filters = NodeFilterKeys("op_block_list", "node_block_list", "op_include_list", "node_include_list")
    builder.add_pass("fp16", keep_io_types=keep_io, **import_node_filters(section, filters, builder))
    clamp_reason = "`fp16` keeps overflowing constants in fp32. Only `onnxconverter_fp16` clamps them."
    section.omit_if_set("min_positive_val", reason=clamp_reason, changes_model=True, unless=1e-7)
    section.omit_if_set("max_finite_val", reason=clamp_reason, changes_model=True, unless=1e4)
    section.omit_if_set("use_symbolic_shape_infer", reason=_OWN_SHAPE_INFERENCE)


def _import_transformers_optimization(section: WorkflowSection, builder: RecipeBuilder) -> None:
    builder.add_pass("cleanup")
    options = section.read_section("optimization_options")
    switches = {
        name: False
        for key, names in _FUSION_SWITCHES.items()
        if not options.read_value(key, BOOLEAN, True)
        for name in names
    }
    if options.read_value("enable_gelu_approximation", BOOLEAN, False):
        switches["approximate_gelu"] = True
    other_keys = [key for key in options.entries if key not in (*_FUSION_SWITCHES, "enable_gelu_approximation")]
    options.omit_if_set(*other_keys, reason="`fuse` chooses equivalent operators for the target.")
    if not section.read_value("only_onnxruntime", BOOLEAN, False):
        builder.add_pass("fuse", **switches)
    if section.read_value("float16", BOOLEAN, False):
        filters = import_node_filters(section, NodeFilterKeys("force_fp32_ops", "force_fp32_nodes"), builder)
        builder.add_pass("fp16", keep_io_types=section.read_value("keep_io_types", BOOLEAN, True), **filters)
    else:
        section.omit_if_set("keep_io_types", "force_fp32_ops", "force_fp32_nodes", reason="`float16` is off.")
    shape_keys = ("model_type", "num_heads", "num_key_value_heads", "hidden_size")
    section.omit_if_set(*shape_keys, reason="`fuse` finds the structure in the graph.", unless=0)
    section.omit_if_set(
        "opt_level", "use_gpu", reason="The runtime optimizes the model for the target when it loads it.", unless=False
    )
    section.omit_if_set("force_fp16_inputs", reason="`fp16` takes the input types from each operator's schema.")
    section.omit_if_set("input_int32", "use_gqa", reason=NO_SUCH_OPTION, changes_model=True, unless=False)


def _import_session_tuning(section: WorkflowSection, builder: RecipeBuilder) -> None:
    section.affects_model = False
    record_data_reference(section, builder, calibrates=False)
    if builder.target.is_cpu:
        import_provider(section, "providers_list", builder)
    elif any(find_target(name) != builder.target for name in section.read_value("providers_list", STRING_LIST, [])):
        section.omit_key("providers_list", "`tune` keeps to the recipe's target.")
    import_provider_options(section, "provider_options_list", builder)
    import_session_config(section, "extra_session_config", builder)
    for key, attribute in _SESSION_LISTS.items():
        import_session_attribute(section, key, attribute, builder)
    for key, (provider, values) in _PROVIDER_FLAGS.items():
        if (value := section.read_value(key, BOOLEAN)) in values and builder.target.provider == provider:
            builder.options[key] = value
    builder.add_pass("tune", io_binding=section.read_value("io_bind", BOOLEAN, False))
    unsupported_keys = ("device", "cpu_cores", "force_evaluate_other_eps", "enable_profiling")
    section.omit_if_set(*unsupported_keys, reason=NO_SUCH_OPTION, unless=False)


def _import_context_binary(section: WorkflowSection, builder: RecipeBuilder) -> None:
    if not builder.target.supports_context_models:
        section.omit_section(f"`compile` makes no context model for {builder.target.name}.", changes_model=True)
        return
    import_provider_options(section, "provider_options", builder)
    import_session_config(section, "session_options", builder)
    builder.add_pass("compile")
    section.omit_if_set("embed_context", "weight_sharing", reason=NO_SUCH_OPTION, changes_model=True, unless=False)
    section.omit_if_set("disable_cpu_fallback", reason="The report names such nodes.", unless=False)


def _import_metadata(section: WorkflowSection, builder: RecipeBuilder) -> None:
    section.omit_section("Burnish writes metadata of its own, and keeps the graph's name.")


_PASS_IMPORTERS: dict[str, Callable[[WorkflowSection, RecipeBuilder], None]] = {
    "addolivemetadata": _import_metadata,
    "dynamictofixedshape": _import_fixed_shapes,
    "epcontextbinarygenerator": _import_context_binary,
    "graphsurgeries": import_surgeries,
    "matmulnbitstoqdq": weight_only.import_qdq_conversion,
    "modelbuilder": weight_only.import_model_builder,
    "onnxconversion": _import_conversion,
    "onnxdynamicquantization": partial(import_quantization, "dynamic"),
    "onnxfloattofloat16": _import_fp16,
    "onnxopversionconversion": _import_opset,
    "onnxpeepholeoptimizer": _import_peephole,
    "onnxquantization": partial(import_quantization, "static"),
    "onnxquantizationpreprocess": _import_preprocess,
    "onnxstaticquantization": partial(import_quantization, "static"),
    "openvinoconversion": openvino.import_conversion,
    "openvinoencapsulation": openvino.import_encapsulation,
    "openvinoioupdate": openvino.import_io_update,
    "openvinooptimumconversion": openvino.import_optimum_conversion,
    "openvinoquantization": openvino.import_quantization,
    "ortsessionparamstuning": _import_session_tuning,
    "orttransformersoptimization": _import_transformers_optimization,
    **{
        name: partial(weight_only.import_weight_only, options)
        for name, options in weight_only.WEIGHT_ONLY_DEFAULTS.items()
    },
}
