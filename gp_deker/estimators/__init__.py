"""The scikit-learn face of the kernels."""

from .._saved import publish as _publish
from ._classifier import InfiniteWidthClassifier
from ._images import ImageWhitener
from ._regressor import InfiniteWidthRegressor

__all__ = ["ImageWhitener", "InfiniteWidthClassifier", "InfiniteWidthRegressor"]
_publish(globals())
