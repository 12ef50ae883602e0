"""Fusions, by the `kind` that a config names."""

from collections.abc import Callable

from medgen.model.config import MedgenConfig
from medgen.model.fusions import recurrent
from medgen.model.fusions.base import Fusion
from medgen.model.fusions.cross_attention import CrossAttentionFusion
from medgen.model.fusions.direct import DirectFusion
from medgen.model.fusions.latent import LatentFusion
from medgen.model.fusions.queries import QueryFusion
from medgen.model.fusions.visualbert import VisualBertFusion

FUSIONS: dict[str, Callable[[MedgenConfig, int], Fusion]] = {
    "queries": QueryFusion,
    "cross-attention": CrossAttentionFusion,
    "direct": DirectFusion,
    "visualbert": VisualBertFusion,
    "product": recurrent.ProductFusion,
    "stacked-attention": recurrent.StackedAttentionFusion,
    "bilinear-attention": recurrent.BilinearAttentionFusion,
    "compact-bilinear": recurrent.CompactBilinearFusion,
    "latent": LatentFusion,
}
