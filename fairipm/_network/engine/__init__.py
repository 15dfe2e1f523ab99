"""Trains a stack of networks that differ only in λ. Arrays in, arrays out."""

try:
    import optax  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"Training a network needs JAX and optax, which could not be loaded ({error}). Install "
        "them with `pip install jax optax`, or use FairBoostingClassifier or "
        "FairBoostingRegressor, which need neither."
    ) from error
