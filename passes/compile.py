"""Run the target's compiler on the finished model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from .base import Finding, Outcome, Pass

if TYPE_CHECKING:
    import onnx_ir as ir

    from .context import Context


@dataclass(frozen=True, kw_only=True)
class Compile(Pass):
    """Compile the model ahead of time: a TensorRT-RTX engine, or a provider's context model.

    The portable model is written too.
    """

    name: ClassVar[str] = "compile"
    exact: ClassVar[bool] = True

    def run(self, model: ir.Model, context: Context) -> Outcome:
        context.set_status(f"Compiling for {context.target.name}")
        compilation = context.compile_model(model)
        fallback = Finding("The compiler left these nodes to the CPU", compilation.cpu_nodes, "cpu_fallback")
        return Outcome(
            model,
            changed=False,
            summary=compilation.summary,
            counts=compilation.counts,
            findings=(fallback,) if compilation.cpu_nodes else (),
            failure=compilation.failure,
            artifacts=compilation.files,
        )
