"""Plots, as scikit-learn style Display classes."""

from fairipm.plot._frontier import FrontierDisplay
from fairipm.plot._group_cdf import GroupCDFDisplay

__all__ = ["FrontierDisplay", "GroupCDFDisplay"]
