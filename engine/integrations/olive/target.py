"""Olive's systems, and the provider and session settings that are spread over a workflow."""

from collections.abc import Mapping
from typing import Any

from ...targets.registry import TARGETS, find_target
from ...targets.spec import TargetSpec
from .recipe_builder import RecipeBuilder
from .workflow import BOOLEAN, SCALAR_MAPPING, STRING, WorkflowSection

_DEFAULT_TARGET_BY_DEVICE = {"cpu": "cpu", "gpu": "cuda", "npu": "qnn"}
_DEVICE_OPTIONS = {
    "QNNExecutionProvider": {device: {"backend_type": device} for device in ("cpu", "gpu")},
    "OpenVINOExecutionProvider": {device: {"device_type": device.upper()} for device in _DEFAULT_TARGET_BY_DEVICE},
}
"""The provider options that Olive derives from an accelerator's `device`."""
_PROVIDERS_SCHEMA = {"type": "array", "items": {"type": ["string", "array"], "items": STRING, "minItems": 1}}
_REMOTE_SYSTEM_REASON = "Burnish runs where it is started. For other machines, use --scheduler."


def import_target(workflow: WorkflowSection, builder: RecipeBuilder) -> None:
    systems = workflow.read_section("systems", affects_model=False)
    target = resolve_section(workflow, "target", systems)
    if target:
        _import_system(target, builder)
    host_name = workflow.has_type("host", str) and systems.format_key_path(workflow.read_value("host", STRING))
    if not (target and target.name == host_name) and (host := resolve_section(workflow, "host", systems)):
        host.omit_section(_REMOTE_SYSTEM_REASON)
    systems.omit_remaining_keys("It is not the workflow's target.")


def resolve_section(parent: WorkflowSection, key: str, definitions: WorkflowSection) -> WorkflowSection | None:
    """Return the section under `key`, which is either inline or the name of an entry of `definitions`."""
    if not parent.has_type(key, str):
        section = parent.read_section(key, nested="config", affects_model=False)
        return section if section.entries else None
    name = parent.read_value(key, STRING)
    if name not in definitions:
        raise parent.create_error(f"`{key}` names {name!r}, which is not under `{definitions.name}`")
    return definitions.read_section(name, nested="config")


def _import_system(system: WorkflowSection, builder: RecipeBuilder) -> None:
    if system.read_value("type", STRING, "LocalSystem").lower() != "localsystem":
        system.omit_key("type", _REMOTE_SYSTEM_REASON)
    accelerators = system.read_sections("accelerators", affects_model=True)
    for other in accelerators[1:]:
        other.omit_section("Only the first is taken. Give more with --target.", changes_model=True)
    if accelerators:
        _import_accelerator(accelerators[0], builder)


def _import_accelerator(accelerator: WorkflowSection, builder: RecipeBuilder) -> None:
    device = accelerator.read_value("device", STRING, "").lower()
    accelerator.omit_if_set("memory", reason="Burnish does not split a model.")
    if "execution_providers" in accelerator:
        import_provider(accelerator, "execution_providers", builder)
        builder.is_target_stated = True
    elif device not in _DEFAULT_TARGET_BY_DEVICE:
        accelerator.omit_key("device", "It names no provider, so the target is the CPU.", changes_model=True)
    elif device != "cpu":
        builder.target = TARGETS[_DEFAULT_TARGET_BY_DEVICE[device]]
        accelerator.omit_key("device", f"It names no provider, so {builder.target.name} is a guess.")
    builder.options |= _DEVICE_OPTIONS.get(builder.target.provider, {}).get(device, {})


def import_provider(section: WorkflowSection, key: str, builder: RecipeBuilder) -> None:
    providers = section.read_value(key, _PROVIDERS_SCHEMA, [])
    names = [entry if isinstance(entry, str) else entry[0] for entry in providers]
    if names != providers:
        section.omit_key(key, "A plugin is loaded from its Python package, not from a path.")
    for index, name in enumerate(names):
        target = find_target(name)
        if target and not index:
            builder.target = target
        elif not (target and target.is_cpu):  # The CPU is the fallback of every provider.
            reason = "Only the first is taken. Give more with --target." if target else "Burnish has no such target."
            section.omit_key(f"{key}.{name}", reason, changes_model=not index)


def import_inference_settings(settings: WorkflowSection, builder: RecipeBuilder) -> None:
    """The settings of a model or a metric choose the provider only if nothing has chosen one yet."""
    providers = settings.read_value("execution_provider", _PROVIDERS_SCHEMA, [])
    if providers and (builder.is_target_stated or not builder.target.is_cpu):
        name = providers[0] if isinstance(providers[0], str) else providers[0][0]
        if find_target(name) != builder.target:
            settings.omit_section(f"They are for {name}, and the target is {builder.target.name}.")
            return
    import_provider(settings, "execution_provider", builder)
    import_provider_options(settings, "provider_options", builder)
    builder.io_binding |= settings.read_value("io_bind", BOOLEAN, False)
    session = settings.read_section("session_options")
    import_session_config(session, "extra_session_config", builder)
    for key in ("intra_op_num_threads", "inter_op_num_threads", "execution_mode", "graph_optimization_level"):
        import_session_attribute(session, key, key, builder)


def import_provider_options(section: WorkflowSection, key: str, builder: RecipeBuilder) -> None:
    """Olive has a mapping, or a list with one for each provider."""
    if not section.has_type(key, list):
        builder.options |= section.read_value(key, SCALAR_MAPPING, {})
        return
    first, *others = section.read_value(key, {"type": "array", "items": SCALAR_MAPPING}) or [{}]
    builder.options |= first
    if any(others):
        section.omit_key(key, "Only the first options are taken.")


def import_session_config(section: WorkflowSection, key: str, builder: RecipeBuilder) -> None:
    for name, value in section.read_value(key, SCALAR_MAPPING, {}).items():
        _set_session_option(section, f"{key}.{name}", {name: value}, builder)


def import_session_attribute(section: WorkflowSection, key: str, attribute: str, builder: RecipeBuilder) -> None:
    values = section.read_value(key, {"type": "array", "items": {"type": ["integer", "string", "null"]}}, [])
    if len(values) > 1:
        section.omit_key(key, "`tune` chooses the values to try.")
    elif values and values[0] is not None:
        _set_session_option(section, key, {attribute: values[0]}, builder)


def _set_session_option(section: WorkflowSection, key: str, setting: Mapping[str, Any], builder: RecipeBuilder) -> None:
    try:
        TargetSpec(provider=builder.target.name, session=setting)
    except ValueError as error:
        section.omit_key(key, str(error))
    else:
        builder.session |= setting
