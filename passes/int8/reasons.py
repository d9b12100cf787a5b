"""The reasons for which a node stays in fp32. The lowercase member name is the code of the finding."""

from enum import Enum

from ..precision import reasons


class Int8SkipReason(Enum):
    USER_EXCLUDED = "`keep_ops` or `keep_nodes` names them."
    NO_KERNEL = "The target has no faster int8 kernel for them. `aim: size` stores their weights in int8."
    NO_WEIGHT = "They have no constant weight: both operands are activations or model inputs."
    NOT_FP32 = "Their weights are not fp32. Put `int8` before `fp16`, or start from the fp32 model."
    UNSUPPORTED_FORM = "int8 kernels do not support their form, such as a Gemm with `alpha` or a non-constant bias."
    PRECISION_CRITICAL = "Their result determines a shape, length or angle, which a small error would change."
    NEEDS_RANGES = "int8 convolutions need static calibration. Use `mode: auto` with real data."
    SUBGRAPH = "They are inside an If, Loop or Scan, where static ranges are not calibrated."
    NOT_FINITE = "Their weights or calibration activations contain NaN or infinity."
    ALL_ZERO = "Their activations were all zero during calibration, so their ranges are unknown."
    MIXED_SCALE = "Their result reaches a model output, and its channels differ too much in scale to share one."
    SHARED_WEIGHT = "Another node needs their weight in fp32, so an int8 copy would make the model larger."
    SLOWER = "On this CPU they are no faster in int8, with their activations and conversions."
    ACCURACY_LIMIT = "They add the most error per MAC. Looser accuracy limits would let them be quantized."


type AnySkipReason = Int8SkipReason | reasons.Fp32Reason
"""Nodes that the data does not exercise have the reasons that all lossy passes share."""
