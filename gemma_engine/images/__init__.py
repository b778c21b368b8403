"""From image files to the views that a tower takes. Needs no JAX."""

from gemma_engine.images.decoding import Picture
from gemma_engine.images.limits import check_pictures

__all__ = ["Picture", "check_pictures"]
