"""When a search counts as converged."""

import numpy as np
import pytest
from scipy.optimize import Bounds

from gp_deker._fitting.search import THOROUGH, Search


@pytest.mark.parametrize(("other_slope", "converged"), [(0.0, True), (0.05, False)])
def test_a_narrow_valley_whose_floor_is_below_rounding(other_slope, converged):
    """The loss is too coarse to show any gain, and the first slope of 0.1 vanishes 1e-9 further on."""

    def objective(position):
        return 1.0, np.array([0.1 + 1e8 * position[0], other_slope])

    search = Search(objective, np.zeros(2), Bounds([-1, -1], [1, 1]), 100, THOROUGH)
    search.run(50, None, lambda search: None)
    assert search.converged == converged
