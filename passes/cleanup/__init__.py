"""Exact rewrites that leave a smaller graph."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from ..base import Outcome, Pass, doc

if TYPE_CHECKING:
    import onnx_ir as ir

    from ..context import Context

RuleName = Literal[
    "local_functions",
    "dead_code",
    "duplicate_weights",
    "constant_nodes",
    "fold_constants",
    "constant_regions",
    "common_subexpressions",
    "constant_if",
    "identity",
    "inference_dropout",
    "no_op_cast",
    "no_op_reshape",
    "no_op_transpose",
    "no_op_slice",
    "no_op_pad",
    "single_operand",
    "empty_concat_input",
    "constant_where",
    "neutral_operand",
    "needless_expand",
    "cast_like",
    "known_sizes",
    "same_sizes",
    "gather_sizes",
    "reshape_target",
    "cast_chain",
    "transpose_chain",
    "transposed_activation",
    "reshape_chain",
    "slice_chain",
    "pad_chain",
    "concat_chain",
    "gather_unsqueeze",
    "negation_chain",
    "sequence_element",
    "batch_norm_into_layer",
    "scale_into_layer",
    "bias_into_layer",
    "scale_into_projection",
    "bias_into_projection",
    "matmul_add",
    "transpose_into_gemm",
    "pad_into_conv",
    "layer_norm",
    "instance_norm",
    "rms_norm",
    "norm_weights",
    "gelu",
]


@dataclass(frozen=True, kw_only=True)
class Cleanup(Pass):
    """Fold constants, remove redundant nodes and fuse subgraphs into standard operators, preserving all results."""

    name: ClassVar[str] = "cleanup"
    exact: ClassVar[bool] = True

    skip: tuple[RuleName, ...] = field(default=(), metadata=doc("Rules to switch off."))

    def run(self, model: ir.Model, context: Context) -> Outcome:
        from .rewrite_driver import clean_up_model

        return clean_up_model(model, context, self.skip)
