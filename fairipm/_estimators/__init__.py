"""What the four estimators share: the route from `fit` to a trainer, and back."""
