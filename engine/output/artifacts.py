"""The metadata and the files that accompany a written model."""

import json
import math
from collections.abc import Iterable, Sequence
from itertools import starmap
from pathlib import Path

import onnx_ir as ir

from burnish.passes import base, context

from ..recipe.serialization import serialize_value
from ..rendering.profile.overlays import write_overlays
from ..rendering.profile.profile_files import write_profile
from ..results.records import Row
from ..support.environment import get_burnish_version
from ..targets.registry import Target
from .saved_outputs import SavedTestCase, write_test_case


def record_provenance(model: ir.Model, steps: Sequence[base.Pass], source_name: str, target: Target) -> None:
    """Record `steps` in the model's metadata, with no date or directory, so that equal runs write equal files."""
    passes = [
        {step.name: options} for step in steps for options in serialize_value(step, lambda path: path.name).values()
    ]
    if passes:
        model.metadata_props["burnish.version"] = get_burnish_version()
        model.metadata_props["burnish.source"] = source_name
        model.metadata_props["burnish.target"] = target.name
        model.metadata_props["burnish.passes"] = json.dumps(passes)


def write_node_reports(row: Row, model: ir.Model, directory: Path) -> None:
    """Write the profile and the graph overlays of `row`, if it has any."""
    if row.profile:
        write_profile(row.profile, model, directory)
    if row.profile or row.divergence:
        layers = row.divergence.layers if row.divergence else ()
        errors = {layer.node: math.inf if layer.non_finite else layer.relative_error for layer in layers}
        measured_errors = {name: error for name, error in errors.items() if error is not None}
        write_overlays(model, directory, profile=row.profile, errors=measured_errors, placement=row.placement)


def write_saved_outputs(
    row: Row,
    model: ir.Model,
    cases: Iterable[tuple[context.Tensors, context.Tensors, context.Tensors]],
    directory: Path,
    has_latency_limit: bool,
) -> None:
    write_test_case(directory, model, starmap(SavedTestCase, cases), _compute_limit_ratio(row, has_latency_limit))


def _compute_limit_ratio(row: Row, has_latency_limit: bool) -> float:
    """Return the row's error as a multiple of its tightest limit, which is above 1 if its results were rejected."""
    checks = [check for accuracy in (row.accuracy, row.unseen) if accuracy for check in accuracy.checks]
    missed_ratios = [check.strain for check in checks if not check.passed]
    is_inexact = row.exactness is not None and not row.exactness.passed
    if not (row.failures and (missed_ratios or is_inexact or not has_latency_limit)):
        return min(max((check.strain for check in checks), default=0.0), 1.0)
    # A failure that no ratio describes, such as a changed interface, tolerates no difference.
    return max((ratio for ratio in missed_ratios if ratio > 1), default=math.inf)
