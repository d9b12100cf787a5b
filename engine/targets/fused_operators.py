"""The fused operators that each target has kernels for, with their element types."""

from collections.abc import Mapping

_TYPE_NAMES = {"f": "FLOAT", "h": "FLOAT16", "b": "BFLOAT16"}

# f is fp32, h fp16, b bf16, and - no kernel. `ms.` abbreviates the domain com.microsoft.
# `attention:key_lengths`: MultiHeadAttention is faster with the length of each row than with a bias.
# `attention:folded_groups`: it is faster with grouped heads along the query axis than with a repeated KV cache.
# `attention:canonical`: the compiler itself fuses MatMul, Add, Softmax and MatMul on four axes.
# `rotary:offset`: the contrib RotaryEmbedding takes a single position id, as that of the first token.
# `slower:<kind>`: the kernel is slower than the separate nodes, by less than a whole-model benchmark always resolves.
_TABLE = """
operator                            cpu cuda webgpu directml tensorrt tensorrt-rtx coreml openvino qnn
Attention                           fh  fhb  -      -        fhb      fhb          -      -        -
ms.MultiHeadAttention               f   fhb  fh     fh       -        -            -      -        -
ms.GroupQueryAttention              fh  hb   fh     fh       -        hb           -      fh       fh
attention:key_lengths               -   fhb  -      -        -        -            -      -        -
attention:folded_groups             f   fhb  -      -        -        -            -      -        -
attention:canonical                 -   -    -      -        fhb      fhb          -      fh       -
slower:skip_norm                    fhb -    -      -        -        -            -      -        -
LayerNormalization                  fhb fhb  fh     fh       fhb      fhb          fh     fh       fh
RMSNormalization                    fh  fhb  fh     -        -        fhb          -      fh       fh
SimplifiedLayerNormalization        fhb fhb  fh     fh       -        fhb          -      fh       fh
ms.SkipLayerNormalization           fhb fhb  fh     fh       -        -            -      fh       -
ms.SkipSimplifiedLayerNormalization fhb fhb  fh     fh       -        fhb          -      fh       -
ms.GroupNorm                        -   fh   fh     fh       -        -            -      fh       -
RotaryEmbedding                     fh  fhb  fh     -        -        fhb          -      -        fh
ms.RotaryEmbedding                  fh  fhb  fh     fh       -        fhb          -      -        -
rotary:offset                       fh  fhb  fh     fh       -        -            -      -        -
Gelu                                f   fhb  fh     -        fhb      fhb          fh     fh       fh
ms.Gelu                             f   fhb  fh     fh       -        -            fh     fh       fh
ms.BiasGelu                         f   fhb  fh     fh       -        -            -      fh       -
ms.FastGelu                         f   fhb  fh     fh       -        -            -      -        -
ms.QuickGelu                        f   fhb  fh     fh       -        -            fh     fh       fh
"""


def get_fused_operators(target_name: str) -> Mapping[str, frozenset[str]]:
    """Return `TargetCapabilities.fused_operators` for `target_name`. It is empty for a target not in the table."""
    header, *rows = (line.split() for line in _TABLE.strip().splitlines())
    if target_name not in header:
        return {}
    column = header.index(target_name)
    return {
        row[0].replace("ms.", "com.microsoft."): frozenset(_TYPE_NAMES[letter] for letter in row[column])
        for row in rows
        if row[column] != "-"
    }
