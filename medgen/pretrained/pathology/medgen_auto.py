"""Saved with every model, so that `trust_remote_code=True` finds the installed medgen package."""

from medgen.model.config import MedgenConfig
from medgen.model.modeling import MedgenModel
from medgen.model.processing import MedgenProcessor

__all__ = ["MedgenConfig", "MedgenModel", "MedgenProcessor"]
