"""Read a model that `compare` evaluates, and align its interface with the baseline's."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from burnish.passes import base, traversal

from ..models.bundle import ModelBundle, read_bundle
from ..models.components import infer_component_name
from ..models.export.spec import ExportOptions
from ..models.locator import locate_model
from ..pipeline.job import Job
from ..support.errors import ModelError
from ..tasks.base import Task
from ..tasks.generation import GenerationTask
from ..tasks.selection import create_generation_task


@dataclass(frozen=True)
class ComparedModel:
    bundle: ModelBundle
    component: str
    """The component in which the cause of a failure is traced."""
    task: Task | None = None
    """None if the baseline's task can run it."""

    @property
    def model(self) -> ir.Model:
        return self.bundle.components[self.component]


def read_candidate(job: Job, location: str) -> ComparedModel:
    """One file of a baseline that has several components replaces the component that its name shows."""
    source, task = job.source, job.task
    path = locate_model(location, job.progress, ExportOptions(task=job.recipe.task))
    bundle, component = read_bundle(path), None
    if not isinstance(task, GenerationTask):
        if len(bundle.components) > 1:
            message = f"{location} cannot be compared: it has several components, and the baseline is one model."
            raise ModelError(f"{message} Name one file.", "interface_mismatch")
        model = _align_interface(bundle.model, source.model, location)
        return ComparedModel(replace(bundle, components={task.main_component: model}), task.main_component)
    if len(source.components) > 1 and not path.is_dir():
        component = infer_component_name(path)
        component = component if component in source.components else task.main_component
        bundle = source.with_component(component, bundle.model)
    # The baseline's config holds for a candidate that has none of its own.
    bundle = replace(bundle, auxiliary_files={**source.auxiliary_files, **bundle.auxiliary_files})
    own_task = create_generation_task(bundle, task.max_new_tokens, location)
    if own_task.name != task.name:
        message = f"{location} cannot be compared: its task is `{own_task.name}`, and the baseline's `{task.name}`."
        raise ModelError(f"{message} Name a variant of the same model.", "interface_mismatch")
    own_task = replace(task, decoder=own_task.decoder, encoder=own_task.encoder)
    return ComparedModel(bundle, component or own_task.main_component, None if own_task == task else own_task)


def _align_interface(model: ir.Model, source: ir.Model, location: str) -> ir.Model:
    """Rename the inputs and outputs of `model` to those of `source`. Unequal names are matched by order."""
    required = traversal.get_required_graph_inputs
    for side, expected, provided, declared in (
        ("input", required(source.graph), required(model.graph), model.graph.inputs),
        ("output", list(source.graph.outputs), list(model.graph.outputs), model.graph.outputs),
    ):
        names, expected_names = ([value.name or "" for value in values] for values in (declared, expected))
        missing = [name for name in expected_names if name not in names]
        unmatched = [value for value in provided if value.name not in expected_names]
        if len(missing) != len(unmatched) and (missing or side == "input"):
            name, owner = (missing[0], location) if missing else (unmatched[0].name or "", "the baseline")
            suggestion = base.format_suggestion(name, names if missing else expected_names)
            raise ModelError(
                f"{location} cannot be compared: {owner} has no {side} {name!r}. {suggestion}", "interface_mismatch"
            )
        if missing:
            values, generator = ir.convenience.create_value_mapping(model.graph), traversal.NameGenerator(model)
            for value, name in zip(unmatched, missing, strict=True):
                if name in values:
                    values[name].name = generator.create_unique_name(name)
                value.name = name
    _align_random_node_names(model, source)
    return model


def _align_random_node_names(model: ir.Model, source: ir.Model) -> None:
    """Random operators are seeded by node name, which other tools change. Unequal names are matched by order."""
    source_nodes, candidate_nodes = (
        list(filter(traversal.is_random, traversal.iter_nodes(each.graph))) for each in (source, model)
    )
    same_op_types = [node.op_type for node in source_nodes] == [node.op_type for node in candidate_nodes]
    if same_op_types and {node.name for node in source_nodes} != {node.name for node in candidate_nodes}:
        expected, names = {node.name for node in source_nodes}, traversal.NameGenerator(model)
        for node in traversal.iter_nodes(model.graph):
            if node.name in expected:
                node.name = names.create_unique_name(node.name or "")
        for node, original in zip(candidate_nodes, source_nodes, strict=True):
            node.name = original.name
