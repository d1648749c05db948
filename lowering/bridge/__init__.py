"""Everything that needs torch, and the only home of its private APIs. Private; import it lazily."""

import warnings

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "Failed to initialize NumPy")  # nothing here needs NumPy
    import torch  # noqa: F401
