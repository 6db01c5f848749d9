"""Pictures of training dynamics, of calibration and of a table's columns. They need the ``plot`` extra."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("gp_deker.plotting needs matplotlib. Install it with `pip install matplotlib`.") from error

from ._calibration import plot_reliability
from ._columns import plot_effect, plot_relevances
from ._training import plot_bands, plot_losses

__all__ = ["plot_bands", "plot_effect", "plot_losses", "plot_relevances", "plot_reliability"]
