"""Call a pass, and translate its exceptions."""

from dataclasses import replace

import onnx_ir as ir

from burnish.passes import base, context

from ..recipe.extensions import get_pass_reference
from ..support.errors import BurnishError, PassError, to_burnish_error
from ..support.plugin_loader import describe_failure, is_symbol_reference, split_symbol_reference
from .overridable_weights import find_overridable_weights


def run_pass(step: base.Pass, model: ir.Model, pass_context: context.Context) -> base.Outcome:
    reference, findings = get_pass_reference(step), find_overridable_weights(step, model)
    try:
        outcome = step.run(model, pass_context)
    except BurnishError, OSError:
        raise
    except Exception as error:
        if is_symbol_reference(reference):
            raise PassError(
                f"The pass {step.name} failed. {describe_failure(error, split_symbol_reference(reference)[0])}"
            ) from error
        if not type(step).__module__.startswith("burnish."):
            raise PassError(f"The pass {step.name} failed: {type(error).__name__}: {error}") from error
        raise to_burnish_error(error, f" in the pass {step.name}") from error
    if not isinstance(outcome, base.Outcome):
        raise PassError(f"The pass {reference} must return a burnish.Outcome, not {type(outcome).__name__}.")
    return replace(outcome, findings=(*findings, *outcome.findings)) if findings else outcome
