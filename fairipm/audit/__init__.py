"""A model's fairness as one page that can be filed. Drawing it needs the `plot` extra."""

from fairipm.audit._report import AuditReport

__all__ = ["AuditReport"]
