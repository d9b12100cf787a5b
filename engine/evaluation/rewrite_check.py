"""A model that checks each rewritten tensor alone, for models whose outputs are too noisy to show a fault.

It runs the original graph, and beside it the nodes that a pass added or changed. Those read the original's
tensors wherever there is one of the same name, so no error is carried from one rewrite to the next.
"""

from typing import Any

import onnx_ir as ir

from burnish.passes import inference, traversal


def build_rewrite_check_model(before: ir.Model, after: ir.Model) -> ir.Model | None:
    """Each output holds (|new - old|^2, |old|^2) for one tensor. None if there is nothing that can be compared."""
    if before.opset_imports.get("") != after.opset_imports.get(""):
        return None
    model = before.clone()
    inference.annotate_model(model)
    graph, names = model.graph, traversal.NameGenerator(model)
    originals = {value.name: value for value in (*graph.inputs, *(v for node in graph for v in node.outputs))}
    original_signatures = {_compute_node_signature(node) for node in before.graph}
    value_mapping: dict[ir.Value, ir.Value] = {}
    sums: list[ir.Value] = []

    def add_node(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(op_type, inputs, attributes, name=names.create_unique_name(f"check_{op_type}"), graph=graph)
        node.outputs[0].name = names.create_unique_name(f"{node.name}_output")
        return node.outputs[0]

    def resolve_value(value: ir.Value) -> ir.Value | None:
        if value not in value_mapping and (tensor := traversal.get_constant(value)) is not None:
            value_mapping[value] = traversal.add_initializer(
                graph, names.create_unique_name(f"{value.name}_new"), tensor
            )
        return value_mapping.get(value) or originals.get(value.name)

    for node in after.graph:
        if (
            _compute_node_signature(node) in original_signatures
            or traversal.is_random(node)
            or traversal.get_subgraphs(node)
        ):
            continue
        inputs = [None if value is None else resolve_value(value) for value in node.inputs]
        if any(resolved is None and value is not None for resolved, value in zip(inputs, node.inputs, strict=True)):
            continue
        copy = ir.Node(
            node.domain, node.op_type, inputs, node.attributes.values(), num_outputs=len(node.outputs), graph=graph
        )
        copy.name = names.create_unique_name(f"{node.name}_new")
        for output, new in zip(node.outputs, copy.outputs, strict=True):
            new.name = output.name and names.create_unique_name(f"{output.name}_new")
            old = originals.get(output.name)
            if old is None:
                value_mapping[output] = new
            elif old.dtype == ir.DataType.FLOAT:
                squares = [
                    add_node("ReduceSumSquare", add_node("Flatten", part, axis=0))
                    for part in (add_node("Sub", new, old), old)
                ]
                sums.append(add_node("Squeeze", add_node("Concat", *squares, axis=0)))
    if not sums:
        return None
    graph.outputs.clear()
    for value in sums:
        value.type = ir.TensorType(ir.DataType.FLOAT)
        graph.outputs.append(value)
    return model


def _compute_node_signature(node: ir.Node) -> tuple[Any, ...]:
    """Equal for nodes with the same operator, attributes and values. Copies of a model share their tensor objects."""
    inputs = tuple(value and (value.name, id(value.const_value)) for value in node.inputs)
    attributes = tuple(
        sorted((name, repr(a.value)) for name, a in node.attributes.items() if a.type != ir.AttributeType.GRAPH)
    )
    return node.domain, node.op_type, inputs, attributes, tuple(value.name for value in node.outputs)
