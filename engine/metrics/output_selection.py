"""Turn a model's outputs into those that the limits apply to: `accuracy.postprocess`, then `accuracy.ignore`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..support.errors import RecipeError
from ..support.plugin_loader import describe_failure, load_symbol, split_symbol_reference
from .detections import create_unknown_name_error
from .spec import AccuracySpec

type Tensors = Mapping[str, Any]
type OutputSelector = Callable[[Tensors, Tensors], Tensors]
"""Takes a batch's outputs and its feed."""


def create_output_selector(spec: AccuracySpec) -> OutputSelector:
    postprocess = _load_postprocessor(str(spec.postprocess)) if spec.postprocess else None

    def select_outputs(outputs: Tensors, feed: Tensors) -> Tensors:
        outputs = postprocess(outputs, feed) if postprocess else outputs
        if not spec.ignore:
            return outputs
        if unknown := [name for name in spec.ignore if name not in outputs]:
            raise create_unknown_name_error("ignore", "output", unknown[0], outputs)
        if outputs.keys() <= set(spec.ignore):
            raise RecipeError("accuracy.ignore names every output, so nothing is verified. Remove one.", "all_ignored")
        return {name: value for name, value in outputs.items() if name not in spec.ignore}

    return select_outputs


def _load_postprocessor(reference: str) -> OutputSelector:
    function = load_symbol(reference)
    file, name = split_symbol_reference(reference)

    def postprocess_outputs(outputs: Tensors, feed: Tensors) -> Tensors:
        try:
            arguments = {"inputs": _copy_tensors(feed)} if "inputs" in inspect.signature(function).parameters else {}
            results = {key: np.asarray(value) for key, value in function(_copy_tensors(outputs), **arguments).items()}
            if not results:
                raise ValueError("the dict is empty")
        except (Exception, SystemExit) as error:
            message = f"accuracy.postprocess: {name} must return a dict of arrays. {describe_failure(error, file)}"
            raise RecipeError(message, "postprocess_failed") from error
        return results

    return postprocess_outputs


def _copy_tensors(tensors: Tensors) -> Tensors:
    """A user's function may modify its arguments, which are cached."""
    return {name: value.copy() if isinstance(value, np.ndarray) else value for name, value in tensors.items()}
