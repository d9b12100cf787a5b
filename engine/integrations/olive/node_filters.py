"""Olive's block and include lists, as the `keep_ops` and `keep_nodes` of our passes."""

from typing import NamedTuple

from ...recipe.loader import read_recipes
from ...support.progress import Progress
from .recipe_builder import RecipeBuilder
from .workflow import STRING_LIST, WorkflowSection

_REWRITING_PASSES = ("fix_shapes", "opset", "cleanup")


class NodeFilterKeys(NamedTuple):
    """The option names of the four lists in one Olive pass."""

    skip_ops: str
    skip_nodes: str
    only_ops: str = ""
    only_nodes: str = ""


def import_node_filters(section: WorkflowSection, keys: NodeFilterKeys, builder: RecipeBuilder) -> dict[str, list[str]]:
    """Convert the lists under `keys`. Inverting an include list and detecting unknown names need the model file."""
    filters: list[list[str]] = [section.read_value(key, STRING_LIST, []) if key else [] for key in keys]
    skip_ops, skip_nodes, only_ops, only_nodes = filters
    if not any(filters):
        return {}
    if builder.model_file is None:
        reason = "An include list cannot be inverted without the ONNX file. Set `keep_ops` or `keep_nodes`."
        section.omit_if_set(keys.only_ops, keys.only_nodes, reason=reason, changes_model=True)
        return {"keep_ops": skip_ops, "keep_nodes": skip_nodes}
    types = _compute_op_types(builder)
    present_types = set(types.values())
    for key, names, known in zip(keys, filters, (present_types, types) * 2, strict=True):
        if missing_names := [name for name in names if name not in known]:
            section.omit_key(key, f"The model has no {', '.join(missing_names)}.")
    selected_nodes = set(only_nodes or types).intersection(types)
    converted = {types[name] for name in selected_nodes}.intersection(only_ops or present_types).difference(skip_ops)
    selected_nodes.difference_update(skip_nodes)
    return {
        "keep_ops": sorted(present_types - converted),
        "keep_nodes": [name for name, op_type in types.items() if op_type in converted and name not in selected_nodes],
    }


def _compute_op_types(builder: RecipeBuilder) -> dict[str, str]:
    """Return the operator type of each node name after the passes so far, which add and remove nodes."""
    from ...pipeline.job import open_job

    passes = [{name: options} for name, options in builder.passes if name in _REWRITING_PASSES]
    partial_recipe = {"model": builder.model_file, "target": builder.target.name, "passes": passes, "evaluate": False}
    with open_job(read_recipes(partial_recipe)[0], Progress()) as job:
        return {str(node.name): node.op_type for node in job.run_passes().model.graph.all_nodes()}
