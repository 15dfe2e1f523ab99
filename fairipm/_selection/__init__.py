"""Paths over λ, cross-validation and certificates: the work behind `FairSearchCV`."""
