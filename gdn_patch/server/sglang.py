"""Where our kernels go into SGLang."""

from ..hosts import sglang
from . import packed
from .seam import Seam

# No prefetching: which kernel SGLang runs just before this one depends on its settings.
SEAMS = (Seam(sglang.PACKED_DECODE, "fla", packed.attach),)
