"""Why a node stays in fp32, in the words of the report."""

from enum import Enum

from ..simulation.float_format import FloatFormat


class Fp32Reason(Enum):
    """The values are templates for `format_text`. Those that the quantizing passes report have no fields."""

    USER_EXCLUDED = "`keep_ops` or `keep_nodes` names them."
    UNKNOWN_OP_OR_TYPE = "The operator or an input type is unknown, so {format} might not load."
    FP32_ONLY_SCHEMA = "The operator is fp32-only in this opset. The `opset` pass may lift that."
    NO_KERNEL = "The target has no {format} kernel for them."
    CONTAINER = "Subgraph boundaries and sequences keep their types. The nodes inside are converted."
    RANDOM = "Random operators are left unchanged."
    QUANTIZED = "They belong to a quantized region, where a Cast would prevent integer kernel fusion."
    NOT_ALLOWLISTED = "Their operator is not known to be safe in {format}. `force_ops` converts it."
    SHAPE_COMPUTATION = "They compute a shape, index, length or scale, which rounding would change."
    POSITION = "They compute positions, counts or angles, which must be exact."
    DISCONTINUOUS = "Their result is rounded or compared, so a rounding error could flip it."
    STATISTIC = "They are normalization statistics or long sums, which overflow or lose small terms in {format}."
    RANGE_EXPANSION = (
        "They compute or read powers, exponentials or reciprocals, which may overflow or amplify rounding."
    )
    ILL_CONDITIONED = "They are or feed a division, root or logarithm, which amplifies errors near 0."
    CANCELLATION = (
        "Their results may be near 0, where {format} kernels for Tanh and its like lose most of their digits."
    )
    LOOP_CARRIED = "Their result is loop-carried, so rounding errors would accumulate."
    RECURRENT_STATE = "They update state that the caller feeds back, so rounding errors would accumulate."
    UNEXECUTED = "They belong to, or only feed, a subgraph that no sample executed. Add samples that execute it."
    EMPTY_TENSOR = "Their results were empty, or only fed empty tensors, on every sample. Add samples that fill them."
    UNMEASURED_RANGE = "They read a value whose range the data cannot show: fed-back state or an unexecuted branch."
    DYNAMIC_SUM = "They make or read a sum over a dynamic axis, which may overflow. Bound it with `target.shapes`."
    INPUT_PREPROCESSING = "They preprocess a raw input, whose range is unknown."
    CONSTANT_FOLDABLE = "They read only constants and shapes, so {format} would gain nothing."
    CONSTANT_OVERFLOW = "They use a constant above the {format} maximum, {largest:g}."
    CONSTANT_UNDERFLOW = "They use a constant, such as an epsilon, that underflows {format}."
    LARGE_OFFSET = "They add a large constant, which would absorb the other operand in {format}."
    EXTREME_SCALE = "Constants scale their values close to {format} overflow or underflow."
    ATTENTION_MASK = "They build an attention mask, which is clamped to -{mask_limit:g} where it is cast to {format}."
    LONG_ACCUMULATION = (
        "They sum thousands of products, and this target keeps such sums in {format}. Data would show the cost."
    )
    KERNEL_DEFECT = (
        "This target's fp16 kernel misplaces positions beyond 2048. With `fix_shapes`, shorter ones convert."
    )
    PREVIOUS_CONVERSION = "An earlier conversion left them in fp32, and their doc string says why."
    OVERFLOW = "Their activations on the data leave too little headroom below the {format} maximum, {largest:g}."
    UNDERFLOW = "Their activations on the data underflow {format}."
    ACCURACY_LOSS = "They have the highest error per MAC. Relax the `accuracy` limits to convert them."
    INVALID_OUTPUT = "In {format} they overflow or change a shape on some of the data, or add the most error."
    RUNTIME_ERROR = "In {format} the runtime cannot load or run them, or else they add the most error."
    WEIGHT_ROUNDING_ERROR = "Rounding their weights misses a limit. Relax the `accuracy` limits to convert them."
    CAST_OVERHEAD = "They are memory-bound, and their Casts would cost more than {format} saves."

    def format_text(self, float_format: FloatFormat) -> str:
        text: str = self.value
        return text.format(format=float_format.name, largest=float_format.largest, mask_limit=float_format.mask_limit)


FP32_WEIGHT_REASONS = frozenset(
    {
        Fp32Reason.USER_EXCLUDED,
        Fp32Reason.PREVIOUS_CONVERSION,
        Fp32Reason.UNKNOWN_OP_OR_TYPE,
        Fp32Reason.QUANTIZED,
        Fp32Reason.NOT_ALLOWLISTED,
        Fp32Reason.SHAPE_COMPUTATION,
        Fp32Reason.POSITION,
        Fp32Reason.DISCONTINUOUS,
        Fp32Reason.ILL_CONDITIONED,
        Fp32Reason.INPUT_PREPROCESSING,
        Fp32Reason.RECURRENT_STATE,
        Fp32Reason.UNEXECUTED,
        Fp32Reason.EMPTY_TENSOR,
        Fp32Reason.CONSTANT_UNDERFLOW,
        Fp32Reason.LARGE_OFFSET,
        Fp32Reason.WEIGHT_ROUNDING_ERROR,
    }
)
"""For any other reason, a node's large weights can still be stored in fp16 and upcast when the model loads."""

PERSISTED_REASONS = frozenset(
    {
        Fp32Reason.USER_EXCLUDED,
        Fp32Reason.OVERFLOW,
        Fp32Reason.UNDERFLOW,
        Fp32Reason.CANCELLATION,
        Fp32Reason.ACCURACY_LOSS,
        Fp32Reason.INVALID_OUTPUT,
        Fp32Reason.RUNTIME_ERROR,
        Fp32Reason.WEIGHT_ROUNDING_ERROR,
        Fp32Reason.LONG_ACCUMULATION,
        Fp32Reason.KERNEL_DEFECT,
        Fp32Reason.UNEXECUTED,
        Fp32Reason.EMPTY_TENSOR,
        Fp32Reason.UNMEASURED_RANGE,
        Fp32Reason.DYNAMIC_SUM,
    }
)
"""A later run cannot derive these from the graph, so they follow `DOC_STRING_MARKER` in the doc string of the node."""

DOC_STRING_MARKER = "Burnish left this node and its like in fp32."
