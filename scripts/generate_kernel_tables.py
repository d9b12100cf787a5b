"""Regenerate the kernel tables in engine/targets/rules/kernels/.

    python scripts/generate_kernel_tables.py cpu        # from the installed ONNX Runtime's kernel registry
    python scripts/generate_kernel_tables.py webgpu     # from the installed plugin's placement of single nodes
    python scripts/generate_kernel_tables.py cuda --document OperatorKernels.md --version 1.32.0
    python scripts/generate_kernel_tables.py directml --document OperatorKernels.md --version 1.24.4

The document is docs/OperatorKernels.md of ONNX Runtime's repository, at the release that ships the provider.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from burnish.engine.runtime.devices import create_session_options
from burnish.engine.targets.registry import TARGETS, Target
from burnish.engine.targets.session_config import create_session_config
from burnish.passes.capabilities import SessionSettings

type Kernel = tuple[str, str, range, Mapping[str, set[str]]]
"""The domain, the operator, its versions, and the element types of each type variable."""

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "engine/targets/rules/kernels"
DOMAINS = ("", "ai.onnx.ml", "com.microsoft")
MIN_OPSET = 7
PROBED_TYPES = ("float", "float16", "int32", "int64", "bool", "uint8", "int8", "uint32", "int4", "uint4", "double")
"""Of the types that an operator allows, the first is its default."""
LAYOUT_SENSITIVE_OPS = (
    *(
        "AveragePool",
        "BatchNormalization",
        "Conv",
        "ConvTranspose",
        "DepthToSpace",
        "GlobalAveragePool",
        "GlobalMaxPool",
    ),
    *("GridSample", "InstanceNormalization", "LRN", "MaxPool", "Resize", "SpaceToDepth"),
)
MISSING_KERNEL_PATTERN = re.compile("Could not find an implementation|Provider type for|explicitly disabled")
TENSOR_TYPE_PATTERN = re.compile(r"(?<!\()tensor\((\w+)\)")
SCHEMAS = [schema for schema in runtime.get_all_operator_schema() if schema.domain in DOMAINS]


def read_registry(target: Target) -> Iterator[Kernel]:
    for kernel in runtime.get_all_opkernel_def():
        if kernel.provider == target.provider:
            first, last = kernel.version_range
            types = {name: parse_types(" ".join(allowed)) for name, allowed in kernel.type_constraints.items()}
            # A kernel with no last version serves only its first.
            yield kernel.domain, kernel.op_name, range(first, (last if last < 1000 else first) + 1), types


def read_document(target: Target, document: Path) -> Iterator[Kernel]:
    section = document.read_text(encoding="utf-8").split(f"## Operators implemented by {target.provider}")[1]
    domain = op_type = ""
    for line in section.partition("\n## ")[0].splitlines():
        cells = line.split("|")[1:-1]
        if match := re.match(r"\|\*\*Operator Domain:\*\* \*(.*)\*", line):
            domain = "" if match[1] == "ai.onnx" else match[1]
        elif len(cells) == 4 and (versions := [int(number) for number in re.findall(r"\d+", cells[2])]):
            op_type = cells[0] or op_type
            types = {name: parse_types(text) for name, text in re.findall(r"\*\*(\w+)\*\* = ([^<]*)", cells[3])}
            yield domain, op_type, range(versions[0], versions[-1] + 1), types


def parse_types(text: str) -> set[str]:
    return set(TENSOR_TYPE_PATTERN.findall(text))


def probe_plugin(target: Target) -> Iterator[Kernel]:
    """A plugin does not expose its registry, so load one node for each version, and each type of each variable."""
    session = {"graph_optimization_level": "disable", "intra_op_num_threads": 1}
    config = create_session_config(target, SessionSettings(session=session))
    options = create_session_options(config)
    options.log_severity_level = 4
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    # The plugin recreates its device for every session, unless one stays open.
    relu = next(schema for schema in SCHEMAS if (schema.name, schema.since_version) == ("Relu", 14))
    _open_session = ort.InferenceSession(build_node_model(relu, 14, {"T": "float"}, 1).SerializeToString(), options)
    for schema in SCHEMAS:
        if schema.domain == "ai.onnx.ml" or (opset := find_opset(schema)) is None:
            continue
        allowed = {
            entry.type_param_str: parse_types(" ".join(entry.allowed_type_strs)) for entry in schema.type_constraints
        }
        choices = {name: [entry for entry in PROBED_TYPES if entry in types] for name, types in allowed.items()}
        if not all(choices.values()):
            continue

        def has_kernel(types: Mapping[str, str], schema: Any = schema, opset: int = opset) -> bool:
            return query_kernel(target, options, schema, opset, types)

        # Float variables usually take one type together, so each is varied from an all-fp32 and an all-fp16 node.
        defaults = {name: types[0] for name, types in choices.items()}
        candidates = [
            {name: entry if entry in types else types[0] for name, types in choices.items()}
            for entry in PROBED_TYPES[:6]
        ]
        candidates += [
            defaults | {name: entry} for name, types in choices.items() for entry in types[1:3] if len(choices) > 1
        ]
        distinct = list({tuple(types.items()): types for types in candidates}.values())
        bases = [types for types in distinct if has_kernel(types)]
        if bases:
            supported = {name: {base[name] for base in bases} for name in choices}
            for name, types in choices.items():
                supported[name] |= {
                    entry for entry in set(types) - supported[name] if has_kernel(bases[0] | {name: entry})
                }
            yield schema.domain, schema.name, range(schema.since_version, schema.since_version + 1), supported


def find_opset(schema: Any) -> int | None:
    """Return an opset in which `schema` is current, or None if it was replaced before `MIN_OPSET`."""
    opset = schema.since_version if schema.domain else max(schema.since_version, MIN_OPSET)
    versions = (other.since_version for other in SCHEMAS if (other.domain, other.name) == (schema.domain, schema.name))
    return None if any(schema.since_version < version <= opset for version in versions) else opset


def query_kernel(target: Target, options: Any, schema: Any, opset: int, types: Mapping[str, str]) -> bool:
    """A layout transformation needs a rank. The shape inference of contrib operators may abort on a wrong one."""
    for rank in [None] if schema.domain or schema.name not in LAYOUT_SENSITIVE_OPS else [4, None]:
        try:
            model = build_node_model(schema, opset, types, rank).SerializeToString()
            groups = ort.InferenceSession(model, options, enable_fallback=False).get_provider_graph_assignment_info()
        except Exception as error:
            if MISSING_KERNEL_PATTERN.search(str(error)):
                return False
            if f"/{target.name}/" in str(error):  # The kernel exists, and rejects the placeholder attributes.
                return True
        else:
            assigned = {(group.ep_name, node.op_type) for group in groups for node in group.get_nodes()}
            return (target.provider, schema.name) in assigned
    return False


def build_node_model(schema: Any, opset: int, types: Mapping[str, str], rank: int | None) -> onnx.ModelProto:
    def declare_value(name: str, parameter: Any, value_rank: int | None) -> onnx.ValueInfoProto:
        type_name = types.get(parameter.typeStr) or min(parse_types(parameter.typeStr))
        shape = None if value_rank is None else [None] * value_rank
        return helper.make_tensor_value_info(name, onnx.TensorProto.DataType.Value(type_name.upper()), shape)

    # Optional inputs with a type variable of their own are not given, so those variables accept every type.
    parameters = schema.inputs[: max(schema.min_input, 1)]
    inputs = [declare_value(f"x{index}", entry, None if index else rank) for index, entry in enumerate(parameters)]
    outputs = [
        declare_value(f"y{index}", entry, None)
        for index, entry in enumerate(schema.outputs[: max(schema.min_output, 1)])
    ]
    attributes = {
        name: create_attribute(name, entry, outputs) for name, entry in schema.attributes.items() if entry.required
    }
    if "num_outputs" in schema.attributes:
        attributes["num_outputs"] = 1
    input_names, output_names = ([value.name for value in values] for values in (inputs, outputs))
    if schema.domain:  # Some contrib operators abort the process unless every optional input has a slot.
        input_names += [""] * (len(schema.inputs) - len(inputs))
    node = helper.make_node(schema.name, input_names, output_names, "node", domain=schema.domain, **attributes)
    opsets = [helper.make_opsetid(domain, version) for domain, version in {"": 21, schema.domain: opset}.items()]
    return helper.make_model(helper.make_graph([node], "probe", inputs, outputs), ir_version=11, opset_imports=opsets)


def create_attribute(name: str, attribute: Any, outputs: list[onnx.ValueInfoProto]) -> Any:
    if attribute.type.name == "GRAPH":
        dtype = outputs[0].type.tensor_type.elem_type
        cast = [helper.make_node("Constant", [], ["one"], value=helper.make_tensor("one", 1, [], [1.0]))]
        cast.append(helper.make_node("Cast", ["one"], [name], to=dtype))
        return helper.make_graph(cast, name, [], [helper.make_tensor_value_info(name, dtype, None)])
    special = {"to": outputs[0].type.tensor_type.elem_type, "equation": "...->...", "direction": "LEFT"}
    return special.get(name) or {"INT": 1, "INTS": [1, 1], "FLOAT": 1.0, "FLOATS": [1.0]}.get(attribute.type.name, "")


def format_table(kernels: Iterator[Kernel]) -> Iterator[str]:
    """Yield `operator version,... variable=type,...`, with one line for the versions that have the same types."""
    versions_by_operator = defaultdict(set)
    for schema in SCHEMAS:
        versions_by_operator[schema.domain, schema.name].add(schema.since_version)
    types_by_version: dict[tuple[str, int], dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for domain, op_type, versions, types in kernels:
        for version in versions_by_operator[domain, op_type].intersection(versions):
            merged = types_by_version[f"{domain}.{op_type}".lstrip("."), version]
            for name, allowed in types.items():
                merged[name] |= allowed
    lines = defaultdict(list)
    for (operator, version), types in sorted(types_by_version.items()):
        constraints = " ".join(f"{name}={','.join(sorted(allowed))}" for name, allowed in sorted(types.items()))
        lines[operator, constraints].append(str(version))
    for (operator, constraints), versions in lines.items():
        yield f"{operator} {','.join(versions)} {constraints}".rstrip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=["cpu", "cuda", "directml", "webgpu"])
    parser.add_argument("--document", type=Path)
    parser.add_argument("--version", help="the ONNX Runtime release of the document")
    options = parser.parse_args()
    target = TARGETS[options.target]
    if target.is_cpu:
        kernels, source = read_registry(target), f"the kernel registry of ONNX Runtime {ort.__version__}"
    elif target.plugin_module:
        kernels, source = probe_plugin(target), f"{target.package.name} {metadata.version(target.package.name)}"
    elif options.document and options.version:
        kernels, source = (
            read_document(target, options.document),
            f"OperatorKernels.md of ONNX Runtime {options.version}",
        )
    else:
        parser.error(f"{target.name} needs --document and --version")
    lines = [f"# Generated by scripts/generate_kernel_tables.py from {source}.", *format_table(kernels)]
    (OUTPUT_DIRECTORY / f"{target.name}.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
