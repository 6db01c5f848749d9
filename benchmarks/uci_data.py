"""The UCI regression sets, from a folder of ``NAME.npz`` files."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def load_uci(folder: str | Path, name: str) -> tuple[Array, Array, NDArray[np.int64]]:
    """The inputs, the targets, and each standard split's test rows."""
    path = Path(folder) / f"{name}.npz"
    try:
        with np.load(path) as data:
            return data["x"].astype(np.float64), data["y"].astype(np.float64), data["test_rows"].astype(np.int64)
    except (OSError, KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise SystemExit(
            f"Cannot read {path}: {error}. It must be a numpy.savez file with x (rows × features), y, and test_rows "
            "(splits × test size)."
        ) from None


def load_split(folder: str | Path, name: str, split: int) -> tuple[Array, Array, Array, Array]:
    """``x_train, y_train, x_test, y_test`` in their own units."""
    x, y, test_rows = load_uci(folder, name)
    test = np.isin(np.arange(len(y)), test_rows[split])
    return x[~test], y[~test], x[test], y[test]
