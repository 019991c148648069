"""A CNN that predicts a fine grid from a coarse one, as a residual over interpolation (Höhlein et al. 2020)."""

from .task import Downscaling

__all__ = ["Downscaling"]
