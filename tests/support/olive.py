"""Small Olive workflows."""

import json
from pathlib import Path

import burnish


def create_workflow(*passes, **keys):
    model = {"type": "ONNXModel", "model_path": "model.onnx"}
    return {"input_model": model, "passes": {f"p{index}": step for index, step in enumerate(passes)}} | keys


def import_workflow(*passes, **keys):
    return burnish.import_olive(create_workflow(*passes, **keys), folder=".")


def create_pass_config(kind, **options):
    return {"type": kind, **options}


def create_system_config(*providers, device="gpu"):
    return {"type": "LocalSystem", "accelerators": [{"device": device, "execution_providers": list(providers)}]}


def create_checkpoint_config(**keys):
    return {"type": "HfModel", "model_path": "org/net", "task": "text-classification"} | keys


def get_omitted_names(result, *, changes_model=None):
    return [entry.name for entry in result.omissions if changes_model in (None, entry.changes_model)]


def write_json(content, path="workflow.json", **dump_options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(content, **dump_options), encoding="utf-8")
    return path
