"""Burnish's own passes, by the names that recipes use."""

from .base import Pass
from .cleanup import Cleanup
from .compile import Compile
from .conv_transpose import ConvTranspose
from .edits import Freeze, Nms, Preprocess, Rename, Select, Softmax, TopK
from .fix_shapes import FixShapes
from .fp16 import Bf16, Fp16
from .fusion import Fuse
from .int4 import Int4
from .int8 import Int8
from .mask_value import MaskValue
from .onnxconverter_fp16 import OnnxconverterFp16
from .opset import Opset
from .tune import Tune

_PASS_CLASSES = (
    Cleanup,
    ConvTranspose,
    FixShapes,
    Opset,
    MaskValue,
    Fuse,
    Fp16,
    Bf16,
    OnnxconverterFp16,
    Int8,
    Int4,
    Tune,
    Compile,
)
_EDIT_CLASSES = (Select, Rename, Freeze, Preprocess, Softmax, TopK, Nms)

BUILTIN_PASSES: dict[str, type[Pass]] = {step.name: step for step in (*_PASS_CLASSES, *_EDIT_CLASSES)}
