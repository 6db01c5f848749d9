"""The scikit-learn face of the kernels."""

from ._classifier import InfiniteWidthClassifier
from ._images import ImageWhitener
from ._regressor import InfiniteWidthRegressor

__all__ = ["ImageWhitener", "InfiniteWidthClassifier", "InfiniteWidthRegressor"]
