"""Boosted trees under the penalty. Only `backend` imports LightGBM, and only when called."""
