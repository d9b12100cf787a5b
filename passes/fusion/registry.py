"""The kinds of fusion, in the order in which they are applied."""

from . import gelu, group_norm, norms, projections, rotary
from .attention.fusion import fuse_attention
from .kind import FusionKind

KINDS: tuple[FusionKind, ...] = (
    norms.fuse_layer_norm,
    norms.fuse_rms_norm,
    rotary.fuse_rotary_embedding,
    fuse_attention,
    norms.fuse_skip_norm,
    group_norm.fuse_group_norm,
    gelu.fuse_gelu,
    gelu.fuse_quick_gelu,
    projections.pack_projections,
)
