"""gdn_decode, which in a patched server lies inside our private package."""

import importlib
from typing import TYPE_CHECKING

from . import KERNELS_PACKAGE

if TYPE_CHECKING:
    import gdn_decode as kernels
    from gdn_decode.delta_rule.layout import HALF_READS_NEEDS
    from gdn_decode.delta_rule.schedule import Shape
    from gdn_decode.schedule import Gpu
    from gdn_decode.tuning import Ranges, always
else:
    kernels = importlib.import_module(KERNELS_PACKAGE)
    HALF_READS_NEEDS = kernels.delta_rule.layout.HALF_READS_NEEDS
    Shape, Gpu = kernels.delta_rule.schedule.Shape, kernels.schedule.Gpu
    Ranges, always = kernels.tuning.Ranges, kernels.tuning.always

__all__ = ["HALF_READS_NEEDS", "Gpu", "Ranges", "Shape", "always", "kernels"]
