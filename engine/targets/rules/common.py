"""Building blocks of operator support rules.

Rules check only known properties: a value with no shape or dtype violates no shape or dtype rule.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from burnish.passes import capabilities, traversal

from .folding import is_constant
from .kernel_table import check_kernel

UnsupportedReason = capabilities.UnsupportedReason
UnsupportedReasons = Iterator[UnsupportedReason]
SupportRule = Callable[[ir.Node], UnsupportedReasons]


@dataclass(frozen=True, kw_only=True)
class SupportRuleSet:
    display_name: str
    kernel_table: str | None = None
    """The name of a generated table of kernels, for a provider that assigns single nodes."""
    supported_operators: frozenset[str] | None = None
    """An allowlist of standard operators. None allows all but `unsupported_operators`."""
    unsupported_operators: frozenset[str] = frozenset()
    custom_domain_operators: frozenset[str] | None = None
    """An allowlist of operators in other domains. None if unknown."""
    common_rules: tuple[SupportRule, ...] = ()
    operator_rules: Mapping[str, SupportRule] = field(default_factory=dict)
    fp16_rules: Mapping[str, SupportRule] = field(default_factory=dict)
    """Rules for faulty fp16 kernels, whose errors a simulation of rounding does not reproduce."""
    requires_known_ranks: bool = False
    """The provider also rejects nodes for which ONNX Runtime cannot infer an input's rank."""

    def check_node(self, node: ir.Node) -> UnsupportedReasons:
        if traversal.is_op(node, "Constant"):
            return
        if self.kernel_table and (reasons := list(check_kernel(self.kernel_table, self.display_name, node))):
            yield from reasons
            return
        if node.domain != "":
            if self.custom_domain_operators is not None and node.op_type not in self.custom_domain_operators:
                yield UnsupportedReason(f"{self.display_name} has no {node.domain}.{node.op_type} operator", "operator")
            return
        if node.op_type in self.unsupported_operators or (
            self.supported_operators is not None and node.op_type not in self.supported_operators
        ):
            yield UnsupportedReason(f"{self.display_name} has no {node.op_type} operator", "operator")
            return
        if node.op_type in self.operator_rules:
            yield from self.operator_rules[node.op_type](node)
        for rule in self.common_rules:
            yield from rule(node)
        if node.op_type in self.fp16_rules and node.outputs[0].dtype == ir.DataType.FLOAT16:
            yield from self.fp16_rules[node.op_type](node)

    def has_fp16_kernel_bug(self, node: ir.Node) -> bool:
        """Whether `node` would violate one of `fp16_rules` if it were converted to fp16."""
        return node.domain == "" and node.op_type in self.fp16_rules and any(self.fp16_rules[node.op_type](node))


def parse_op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


def get_io_values(node: ir.Node) -> list[ir.Value]:
    return [value for value in (*node.inputs, *node.outputs) if value is not None]


def get_rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_dynamic(value: ir.Value | None) -> bool:
    return None in (traversal.get_static_sizes(value) or ())


def get_ints_attribute(node: ir.Node, name: str) -> list[int]:
    return list(node.attributes.get_ints(name, ()))


def get_spatial_rank(node: ir.Node) -> int | None:
    """Return the number of spatial axes of a convolution, or None if unknown."""
    known_rank = get_rank(traversal.get_optional_input(node, 1)) or get_rank(traversal.get_optional_input(node, 0))
    return None if known_rank is None else known_rank - 2


def reject_if(
    predicate: Callable[[ir.Node], object], reason: str, code: str, fixed_by: str | None = None
) -> SupportRule:
    """Create a rule that rejects the nodes matching `predicate`. `{op}` in `reason` is the node's operator."""

    def rule(node: ir.Node) -> UnsupportedReasons:
        if predicate(node):
            yield UnsupportedReason(reason.format(op=node.op_type), code, fixed_by)

    return rule


def require_max_rank(display_name: str, limit: int) -> SupportRule:
    reason = f"{display_name} does not support tensors of rank above {limit}"
    return reject_if(lambda node: any((get_rank(io) or 0) > limit for io in get_io_values(node)), reason, "max_rank")


def require_constant_inputs(display_name: str, names: Mapping[int, str], fixed_by: str | None = None) -> SupportRule:
    """Create a rule that requires constant inputs. `names` maps each input index to its name."""

    def rule(node: ir.Node) -> UnsupportedReasons:
        for index, name in names.items():
            if not is_constant(value := traversal.get_optional_input(node, index)):
                suggested_pass = "fix_shapes" if is_constant(value, shapes_fixed=True) else fixed_by
                reason = f"{display_name} requires a constant `{name}` input for {node.op_type}"
                yield UnsupportedReason(reason, f"non_constant_{name.lower()}", suggested_pass)

    return rule


def require_max_spatial_rank(display_name: str, limit: int) -> SupportRule:
    reason = f"{display_name} supports only 1-D to {limit}-D {{op}}"
    return reject_if(lambda node: (get_spatial_rank(node) or 0) > limit, reason, "spatial_rank")


def require_2d_input(display_name: str) -> SupportRule:
    reason = f"{display_name} supports only 2-D {{op}}"
    return reject_if(lambda node: get_rank(node.inputs[0]) not in (None, 4), reason, "spatial_rank")


def combine_rules(*rules: SupportRule) -> SupportRule:
    return lambda node: (reason for rule in rules for reason in rule(node))
