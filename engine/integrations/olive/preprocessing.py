"""The image preprocessing in an Olive user script, read from its text. The script is never run."""

import ast
from pathlib import Path
from typing import Any

from ...data.spec import ImageSpec
from ...recipe.document import read_small_file
from ...support.errors import RecipeError

_PARAMETERS = {"Resize": ("size",), "CenterCrop": ("size",), "ToTensor": (), "Normalize": ("mean", "std")}
"""The parameters of each supported transform, in the required order of transforms."""


def parse_image_settings(script: Path) -> dict[str, Any] | None:
    """The `image` section, if the script has one torchvision `Compose`, of steps that it can express exactly."""
    try:
        tree = ast.parse(read_small_file(script))
        calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
        (compose,) = (call for call in calls if _get_callee_name(call) == "Compose")
        (transforms,) = compose.args
        settings = _convert_transforms(transforms.elts) if isinstance(transforms, ast.List | ast.Tuple) else None
        ImageSpec(**settings or {})
    except RecipeError, SyntaxError, RecursionError, MemoryError, ValueError, TypeError, KeyError:
        return None
    return settings


def _convert_transforms(transforms: list[ast.expr]) -> dict[str, Any] | None:
    calls = [transform for transform in transforms if isinstance(transform, ast.Call)]
    names = [_get_callee_name(call) for call in calls]
    is_ordered = names == [name for name in _PARAMETERS if name in names]
    if len(calls) != len(transforms) or not is_ordered or "ToTensor" not in names:
        return None
    arguments = {name: _parse_arguments(call, _PARAMETERS[name]) for name, call in zip(names, calls, strict=True)}
    resize, crop = (arguments[name]["size"] if name in arguments else None for name in ("Resize", "CenterCrop"))
    if isinstance(resize, int) and crop:
        sizes = {"resize": resize, "crop": crop}
    elif isinstance(resize, list) and len(resize) == 2 and not crop:
        sizes = {"size": resize, "fit": "stretch"}
    else:
        return None
    return sizes | arguments.get("Normalize", {"mean": 0, "std": 1})  # `ToTensor` alone gives 0 to 1.


def _parse_arguments(call: ast.Call, parameters: tuple[str, ...]) -> dict[str, Any]:
    """Raises `ValueError` unless they are just these parameters, with literal values."""
    nodes = dict(zip(parameters, call.args, strict=False)) | {str(item.arg): item.value for item in call.keywords}
    if set(nodes) != set(parameters) or len(call.args) > len(parameters):
        raise ValueError(parameters)
    values = {name: ast.literal_eval(node) for name, node in nodes.items()}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def _get_callee_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
