"""Replace the value that an additive attention mask has at masked positions."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from ..base import Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context


@dataclass(frozen=True, kw_only=True)
class MaskValue(Pass):
    """Give attention masks a moderate value, for devices that compute an fp32 model in reduced precision."""

    name: ClassVar[str] = "mask_value"
    exact: ClassVar[bool] = False
    shorthand: ClassVar[str] = "value"

    value: float = field(default=-1e4, metadata=doc("The new value at masked positions.", exclusiveMaximum=0))
    threshold: float = field(default=-3e30, metadata=doc("Constants below this are masks.", exclusiveMaximum=0))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .transform import replace_mask_values

        count = replace_mask_values(model, self.threshold, self.value)
        if not count:
            return Outcome(model, False, f"no mask constant is below {self.threshold:g}")
        return Outcome(
            model, True, f"{count} mask constant{'s' * (count != 1)} set to {self.value:g}", {"masks": count}
        )
