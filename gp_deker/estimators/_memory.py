"""What a classifier predicts for a row that it has seen, if such rows recur."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from .._saved import saved_as
from ._rows import Measurements, copies_in, keys_of
from ._table import Array

# The numbers of labels that the other rows' prediction may count for.
_CONCENTRATIONS = np.logspace(-2, 3, 51)


@saved_as("memory")
class Memory(NamedTuple):
    """A Dirichlet posterior for each training row: its own labels, added to what the other rows predict."""

    log_probabilities: Array

    @classmethod
    def of(cls, measured: Measurements, left_out: Array) -> "Memory | None":
        """:param left_out: Probabilities."""
        counts = np.zeros_like(left_out)
        np.add.at(counts, (measured.rows, measured.y.astype(int)), copies_in(measured.weights))
        totals = counts.sum(1)
        if not (recurs := totals > 1).any():
            return None

        def log_posterior(concentration: float) -> float:
            prior = concentration * left_out[recurs] + 1e-300
            fit = gammaln(prior + counts[recurs]) - gammaln(prior)
            spread = gammaln(concentration + totals[recurs]) - gammaln(concentration)
            return fit.sum() - spread.sum() - np.log(concentration) ** 2 / 8

        best = max(_CONCENTRATIONS, key=log_posterior)
        return cls(np.log(best * left_out + counts + 1e-300) - np.log(best + totals)[:, None])

    def recall(self, seen: Array, cells: Array, predicted: Array) -> Array:
        """``predicted``, but for the rows of ``cells`` that are among the training rows ``seen``."""
        known = {key: place for place, key in enumerate(keys_of(seen))}
        places = np.array([known.get(key, -1) for key in keys_of(cells)])
        return np.where(places[:, None] >= 0, self.log_probabilities[places], predicted)
