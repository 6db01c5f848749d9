"""The scikit-learn face of the kernels."""

from ._regressor import InfiniteWidthRegressor

__all__ = ["InfiniteWidthRegressor"]
