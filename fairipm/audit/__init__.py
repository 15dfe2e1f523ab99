"""A model's fairness as one page that can be filed."""

from fairipm.audit._report import AuditReport

__all__ = ["AuditReport"]
