"""Olive's data configs. A recipe has one set of data, for calibration, accuracy and latency alike."""

from .preprocessing import parse_image_settings
from .recipe_builder import RecipeBuilder
from .workflow import POSITIVE_INTEGER, SHAPE_LIST, STRING, STRING_LIST, WorkflowSection

_DATA_OPTION_HINT = "Save some samples, and import again with --data."


def record_data_reference(referrer: WorkflowSection, builder: RecipeBuilder, *, calibrates: bool) -> None:
    """Note the data config that a pass or a metric names."""
    if referrer.has_type("data_config", dict):
        referrer.omit_key(
            "data_config",
            "Move it to `data_configs`, and name it here.",
            changes_model=calibrates and not builder.data_path,
        )
    elif name := referrer.read_value("data_config", STRING):
        builder.data_references.append((name, calibrates))


def import_data(workflow: WorkflowSection, builder: RecipeBuilder) -> None:
    """Takes the config that a pass calibrates on, else the first that the evaluator or a pass names."""
    configs = workflow.read_sections("data_configs", affects_model=False)
    names = [config.require_value("name", STRING) for config in configs]
    references = sorted(builder.data_references, key=lambda referrer: not referrer[1])
    for name, _ in references:
        if name not in names:
            raise workflow.create_error(f"no entry of `data_configs` has the name {name!r}")
    selected_index = names.index(references[0][0]) if references else 0
    if builder.data_path:
        builder.data["path"] = builder.format_recipe_path(builder.data_path)
    for index, (name, config) in enumerate(zip(names, configs, strict=True)):
        config.name, config.affects_model = f"data_configs.{name}", (name, True) in references
        if builder.data_path:
            if index == selected_index and builder.data_path.is_dir():
                _import_image_settings(config, builder)
            config.omit_section("The samples from --data replace it.")
        elif index == selected_index:
            _import_data_config(config, builder)
        else:
            config.omit_section("A recipe has one set of data.", changes_model=config.affects_model)


def _import_data_config(config: WorkflowSection, builder: RecipeBuilder) -> None:
    container = config.read_value("type", STRING, "DataContainer").lower()
    load_config = config.read_section("load_dataset_config", nested="params")
    loader = load_config.read_value("type", STRING, "").lower()
    if loader == "dummy_dataset" or (container == "dummydatacontainer" and not loader):
        _import_dummy_dataset(load_config, builder)
        return
    if container == "transformersdummydatacontainer" and builder.export:
        builder.data["axes"] = {"sequence": load_config.read_value("seq_len", POSITIVE_INTEGER, 128)}
        _import_count(load_config, "max_samples", "samples", builder)
        _import_count(config.read_section("dataloader_config", nested="params"), "batch_size", "batch_size", builder)
        return
    _import_image_settings(config, builder)
    name, directory = load_config.read_value("data_name", STRING), load_config.read_value("data_dir", STRING)
    if "image" in builder.data and directory and name in ("imagefolder", None):
        _import_image_directory(config, load_config, directory, builder)
        return
    source = f"fetches no data set ({name})" if name else "cannot read this form of data"
    images = " The image preprocessing in its script is carried over." if "image" in builder.data else ""
    reason = f"Burnish {source}, and runs none of Olive's scripts. {_DATA_OPTION_HINT}{images}"
    config.omit_section(reason, changes_model=config.affects_model)


def _import_image_settings(config: WorkflowSection, builder: RecipeBuilder) -> None:
    script = config.read_value("user_script", STRING)
    if script and (image := parse_image_settings(builder.resolve_source_path(script))):
        builder.data["image"] = image


def _import_dummy_dataset(load_config: WorkflowSection, builder: RecipeBuilder) -> None:
    """Import only the shapes. Olive feeds all-ones tensors, and Burnish generates values for each input's role."""
    names = load_config.read_value("input_names", STRING_LIST, [])
    shapes = load_config.read_value("input_shapes", SHAPE_LIST, [])
    load_config.read_value("input_types", STRING_LIST)  # The model's own are the only ones that it accepts.
    _import_count(load_config, "max_samples", "samples", builder)
    if not names:
        load_config.omit_key("input_shapes", "They have no `input_names`. Set `data.generate`.")
    elif len(names) != len(shapes):
        raise load_config.create_error("`input_names` and `input_shapes` must be of one length")
    else:
        builder.data["generate"] = {name: {"shape": shape} for name, shape in zip(names, shapes, strict=True)}


def _import_image_directory(
    config: WorkflowSection, load_config: WorkflowSection, directory: str, builder: RecipeBuilder
) -> None:
    path, split = builder.resolve_source_path(directory), load_config.read_value("split", STRING)
    builder.data["path"] = builder.format_recipe_path(path / split if split and (path / split).is_dir() else path)
    preprocess_config = config.read_section("pre_process_data_config", nested="params")
    _import_count(preprocess_config, "max_samples", "samples", builder)
    _import_count(config.read_section("dataloader_config", nested="params"), "batch_size", "batch_size", builder)
    if preprocess_config.entries:
        preprocess_config.omit_section("Only the `Compose` in the script is read, and no function is run.")
    config.omit_if_set("post_process_data_config", reason="The top score is the class.")


def _import_count(section: WorkflowSection, key: str, recipe_key: str, builder: RecipeBuilder) -> None:
    if count := section.read_value(key, POSITIVE_INTEGER):
        builder.data[recipe_key] = count
