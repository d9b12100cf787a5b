"""Move a model to another version of the standard operators."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ..base import Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class Opset(Pass):
    """Convert the model to another opset, or name the node that cannot be converted."""

    name: ClassVar[str] = "opset"
    exact: ClassVar[bool] = True
    shorthand: ClassVar[str] = "version"

    version: int = field(metadata=doc("The version of the standard operators to convert to.", minimum=7))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from ..graph.opset_conversion import convert_model, find_min_ir_version

        source, source_ir_version = model.opset_imports.get(""), model.ir_version
        if source is None:
            return Outcome(model, False, "the model uses no standard operator")
        changes, notes = [], []
        if source != self.version:
            notes += ["The model's local functions were inlined."] if model.functions else []
            model = convert_model(model, self.version, context)
            changes.append(f"opset {source} to {self.version}")
        required_ir_version = find_min_ir_version(model)
        model.ir_version = required_ir_version if changes else min(required_ir_version, source_ir_version)
        if model.ir_version != source_ir_version:
            changes.append(f"IR version {source_ir_version} to {model.ir_version}")
        return Outcome(model, bool(changes), ", ".join(changes) or f"already at opset {source}", notes=tuple(notes))
