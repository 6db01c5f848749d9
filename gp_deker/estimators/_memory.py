"""What a classifier predicts for a row that it has seen, if such rows recur."""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from .._saved import saved_as
from ._rows import Measurements, copies_in
from ._table import Array

# The numbers of labels that the other rows' prediction may count for.
_CONCENTRATIONS = np.logspace(-2, 3, 51)


@saved_as("memory")
class Memory(NamedTuple):
    """A Dirichlet posterior for each training row: its own labels, added to what the other rows predict."""

    places: dict[bytes, int]
    log_probabilities: Array

    @classmethod
    def of(cls, measured: Measurements, digests: list[bytes], left_out: Array) -> "Memory | None":
        """:param digests: Of the distinct rows.
        :param left_out: Their probabilities.
        """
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
        places = {digest: place for place, digest in enumerate(digests)}
        return cls(places, np.log(best * left_out + counts + 1e-300) - np.log(best + totals)[:, None])

    def recall(self, cells: Array, predicted: Array) -> Array:
        """``predicted``, but for the rows of ``cells`` that are among the training rows."""
        places = np.array([self.places.get(digest, -1) for digest in digests_of(cells)])
        return np.where(places[:, None] >= 0, self.log_probabilities[places], predicted)


def digests_of(cells: Array) -> list[bytes]:
    """Equal rows or images have the same, whatever their dtype."""
    return [blake2b((each.astype(float) + 0.0).tobytes(), digest_size=12).digest() for each in cells]
