"""Hash a column, so that rows can be shuffled by their contents."""

import numpy as np
import pandas as pd


def hash_values(values: np.ndarray) -> np.ndarray:
    """Return a hash of each value, which ignores a fraction's digits beyond about the seventh.

    The last digits differ with the CPU that computed a number, and with the file that it was saved
    in. Whole numbers, such as IDs, keep all of theirs.
    """
    if values.dtype.kind == "f":
        values = values.astype(float)
        mantissas, exponents = np.frexp(values)
        rounded = np.ldexp(mantissas.astype(np.float32).astype(float), exponents)
        values = np.where(values == np.round(values), values, rounded)
    return pd.util.hash_array(values)
