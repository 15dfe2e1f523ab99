"""Losses and kernels, written once for NumPy and JAX."""

from dataclasses import dataclass

from fairipm._objective.losses import Loss


@dataclass(frozen=True)
class Objective:
    """`loss + λ D²`, apart from λ and the terms."""

    loss: Loss
    kernel: str
    bandwidth: float
    penalise_loss: bool  # compare the rows' losses instead of their scores
