"""Every kind. Importing this registers their ops."""

from layerswap.kinds.depthwise.kind import DepthwiseKind
from layerswap.kinds.norm.kind import (
    BatchNormKind,
    GroupNormKind,
    InstanceNormKind,
    LayerNormKind,
    RMSNormKind,
)
from layerswap.kinds.recurrent.kind import GRUKind, LSTMKind, RNNKind
from layerswap.kinds.scan.kind import DeltaRuleKind, SSMKind
from layerswap.runtime import exported, library
from layerswap.unrolling.kind import UnrollKind

KINDS = (
    *(BatchNormKind(), LSTMKind(), DepthwiseKind()),
    *(GroupNormKind(), InstanceNormKind(), LayerNormKind(), RMSNormKind()),
    *(GRUKind(), RNNKind(), SSMKind(), DeltaRuleKind(), UnrollKind()),
)
library.register([kind.name for kind in KINDS])
exported.register()
