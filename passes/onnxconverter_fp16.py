"""onnxconverter-common's fp16 conversion, for pipelines that depend on its exact output."""

import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from . import graph
from .base import InterfaceAspect, Objective, Outcome, Pass, PassError, doc, format_suggestion

if TYPE_CHECKING:
    import onnx_ir as ir

    from .context import Context

_MAX_PROTOBUF_BYTES = 2**31


@dataclass(frozen=True, kw_only=True)
class OnnxconverterFp16(Pass):
    """Convert to fp16 with onnxconverter-common, and evaluate the result against the accuracy limits."""

    name: ClassVar[str] = "onnxconverter_fp16"
    exact: ClassVar[bool] = False

    keep_io_types: bool = field(default=True, metadata=doc("Leave the model's inputs and outputs in fp32."))
    min_positive_val: float = field(
        default=1e-7, metadata=doc("Smaller constants are raised to this.", exclusiveMinimum=0)
    )
    max_finite_val: float = field(
        default=1e4, metadata=doc("Larger constants are clamped to this.", exclusiveMinimum=0)
    )
    op_block_list: tuple[str, ...] | None = field(
        default=None, metadata=doc("Operator types that stay in fp32, in place of the library's own list.")
    )
    node_block_list: tuple[str, ...] = field(default=(), metadata=doc("Names of nodes that stay in fp32."))
    disable_shape_infer: bool = field(default=False, metadata=doc("Skip the library's shape inference."))
    check_fp16_ready: bool = field(default=True, metadata=doc("Refuse a model that already holds fp16 tensors."))

    def may_change(self) -> frozenset[InterfaceAspect]:
        return frozenset() if self.keep_io_types else frozenset({"types"})

    def get_objectives(self) -> frozenset[Objective]:
        return frozenset({"size"})

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from onnxconverter_common import float16

        self._validate_model(model)
        source = graph.serialization.to_proto(model)
        options = {name: value for name, value in vars(self).items() if name not in ("keep_if", "components")}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                proto = float16.convert_float_to_float16(source, **options)
                converted = graph.serialization.from_proto(proto)
            except Exception as error:  # The library has no exception class of its own.
                cause = " ".join(str(error.__cause__ or error).split())
                raise PassError(
                    f"onnxconverter-common could not convert this model ({type(error).__name__}: {cause}). "
                    "Try the `fp16` pass.",
                    "conversion_failed",
                ) from error
        graph.normalization.name_nodes(converted)
        clamped = [str(warning.message) for warning in caught if "truncated" in str(warning.message)]
        return Outcome(
            converted,
            changed=True,
            summary="converted by onnxconverter-common",
            counts={"constants_clamped": len(clamped)},
            notes=(f"onnxconverter-common clamped constants {len(clamped)} times, first: {clamped[0]}.",)
            if clamped
            else (),
        )

    def _validate_model(self, model: ir.Model) -> None:
        names = {node.name or "" for node in graph.traversal.iter_nodes(model.graph)}
        if missing := [name for name in self.node_block_list if name not in names]:
            raise PassError(
                f"node_block_list: no node is named {missing[0]!r}. {format_suggestion(missing[0], names)}",
                "unknown_node",
            )
        if sum(tensor.nbytes for _, tensor in graph.traversal.iter_initializers(model)) >= _MAX_PROTOBUF_BYTES:
            raise PassError("onnxconverter-common takes only models under 2 GB. The `fp16` pass has no such limit.")
