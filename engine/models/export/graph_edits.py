"""Edits of an exported graph: readable names, declared axes, shared weights and the merged decoder."""

import ast
from collections.abc import Mapping, Sequence

import numpy as np
import onnx_ir as ir
import xxhash

from burnish.passes import lazy_tensors, normalization, traversal

CACHE_BRANCH_INPUT = "use_cache_branch"

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"

type _TensorKey = tuple[ir.DataType, tuple[int, ...], bytes]


def rename_interface(model: ir.Model, input_names: Sequence[str], output_names: Sequence[str]) -> None:
    """Name the inputs and outputs. Another value that has one of those names is renamed."""
    graph, names, reserved_names = model.graph, traversal.NameGenerator(model), {*input_names, *output_names}
    for subgraph in traversal.iter_graphs(graph):
        for value in list(traversal.iter_defined_values(subgraph)):
            if value.name in reserved_names:
                value.name = names.create_unique_name(f"{value.name}_internal")
    for index, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:index]:
            graph.append(node := ir.node("Identity", [value], outputs=[ir.Value(type=value.type)]))
            graph.outputs[index] = node.outputs[0]
    for value, name in zip((*graph.inputs, *graph.outputs), (*input_names, *output_names), strict=True):
        value.name = name


def rename_nodes_by_module(model: ir.Model) -> None:
    """Name each node after its PyTorch module, as the TorchScript exporter does: `/layers.0/mlp/up_proj/MatMul`."""
    for node in traversal.iter_nodes(model.graph):
        scopes = ast.literal_eval(node.metadata_props.get(_SCOPES_KEY, "[]"))
        module_path = scopes[-2] if len(scopes) > 1 else ""
        parts = "".join(f".{part}" if part.isdigit() else f"/{part}" for part in module_path.split(".") if part)
        node.name = f"{parts}/{node.op_type}"
    normalization.name_nodes(model)


def remove_debug_metadata(model: ir.Model) -> None:
    """The exporter records stack traces, which contain the paths of the user's files."""
    for graph in traversal.iter_graphs(model.graph):
        for item in (graph, *graph, *traversal.iter_defined_values(graph)):
            item.metadata_props.clear()
            item.doc_string = None


def declare_shapes(model: ir.Model, shapes: Mapping[str, Sequence[int | str]]) -> None:
    """Set the shapes of the inputs and outputs, and drop the others, which use the exporter's own axis names."""
    for graph in traversal.iter_graphs(model.graph):
        for node in graph:
            for value in node.outputs:
                value.shape = None
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape(shapes[value.name or ""])


def share_tied_weights(model: ir.Model) -> None:
    """Store each large weight once. A transposed copy of an embedding table becomes a Transpose of that table."""
    graph, names = model.graph, traversal.NameGenerator(model)
    graph_inputs = set(graph.inputs)
    weights = [value for value, _ in traversal.get_large_initializers(model) if value.graph is graph]
    originals: dict[_TensorKey, ir.Value] = {}
    for value in weights:
        if value not in graph_inputs:
            _replace_initializer(value, originals.setdefault(_hash_array(_get_array(value)), value))
    for table in list(originals.values()):
        if table.graph is None or not any(
            traversal.is_op(node, "Gather") and not index for node, index in table.uses()
        ):
            continue
        array = _get_array(table)
        if array.ndim == 2 and (copy := originals.get(_hash_array(array.T), table)) is not table and copy.graph:
            node = ir.node("Transpose", [table], {"perm": [1, 0]}, name=names.create_unique_name("tied/Transpose"))
            node.outputs[0].name = names.create_unique_name(f"{table.name}_transposed")
            graph.insert_before(graph[0], node)
            _replace_initializer(copy, node.outputs[0])


def merge_decoders(first_step: ir.Model, later_steps: ir.Model) -> ir.Model:
    """Return one If on `use_cache_branch` over both decoders, whose weights are shared in the main graph.

    `first_step` has every output. Those that `later_steps` lacks, the cross-attention cache, are empty in its branch.
    """
    inputs = {value.name: value for model in (first_step, later_steps) for value in model.graph.inputs}
    merged_inputs = {name: _copy_declaration(value) for name, value in inputs.items()}
    outputs = [_copy_declaration(value) for value in first_step.graph.outputs]
    weights: dict[_TensorKey, ir.Value] = {}
    branches = {}
    for prefix, attribute, model in (("no_past", "else_branch", first_step), ("with_past", "then_branch", later_steps)):
        graph = branches[attribute] = model.graph
        graph.name = prefix
        traversal.replace_uses({value: merged_inputs[value.name] for value in graph.inputs})
        graph.inputs.clear()
        results = {value.name: value for value in graph.outputs}
        graph.outputs[:] = [results.get(value.name) or _append_empty_tensor(graph, value) for value in outputs]
        for value in list(graph.initializers.values()):
            assert value.const_value is not None
            if lazy_tensors.is_large(value.const_value):
                shared = traversal.create_constant_value(value.const_value, value.name)
                _replace_initializer(value, weights.setdefault(_hash_array(_get_array(value)), shared))
        for value in list(traversal.iter_defined_values(graph)):
            value.name = f"{prefix}/{value.name}"
    condition = ir.val(CACHE_BRANCH_INPUT, ir.DataType.BOOL, [1])
    graph = ir.Graph(
        [*merged_inputs.values(), condition],
        outputs,
        nodes=[ir.node("If", [condition], branches, outputs=outputs, name="cache_branch")],
        opset_imports={**first_step.opset_imports, **later_steps.opset_imports},
        name="decoder",
    )
    merged = ir.Model(graph, ir_version=first_step.ir_version, producer_name=first_step.producer_name)
    names = traversal.NameGenerator(merged)
    for value in weights.values():
        value.name = names.create_unique_name(value.name or "weight")
        graph.register_initializer(value)
    normalization.name_nodes(merged)
    return merged


def _copy_declaration(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def _append_empty_tensor(graph: ir.Graph, declaration: ir.Value) -> ir.Value:
    """Append Optimum's placeholder for a cache output, which has the shape [0, heads, 1, head size]."""
    assert declaration.shape is not None and declaration.dtype is not None
    dims = [0, *(dim if isinstance(dim, int) else 1 for dim in declaration.shape[1:])]
    output = ir.val(declaration.name, declaration.dtype, dims)
    tensor = ir.Tensor(np.zeros(dims, declaration.dtype.numpy()))
    graph.append(ir.node("Constant", [], {"value": tensor}, outputs=[output], name=f"{declaration.name}/Constant"))
    return output


def _get_array(value: ir.Value) -> lazy_tensors.Array:
    assert value.const_value is not None
    return value.const_value.numpy()


def _hash_array(array: lazy_tensors.Array) -> _TensorKey:
    digest = xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return ir.DataType.from_numpy(array.dtype), array.shape, digest


def _replace_initializer(value: ir.Value, replacement: ir.Value) -> None:
    if replacement is not value:
        traversal.replace_uses({value: replacement})
        traversal.remove_if_unused(value)
