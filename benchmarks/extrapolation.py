"""How often 95% intervals hold beyond the ends of the training data, beside scikit-learn's Matérn GP."""

import argparse
import warnings

import numpy as np
from measure import print_table
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.metrics import coverage

CURVES = {
    "sin 1.5x": lambda x: np.sin(1.5 * x),
    "sin 3x": lambda x: np.sin(3 * x),
    "x/2 + sin 2x": lambda x: x / 2 + np.sin(2 * x),
    "x sin x": lambda x: x * np.sin(x),
    "x/2": lambda x: x / 2,
    "x²/4": lambda x: x**2 / 4,
    "x³/20": lambda x: x**3 / 20,
    "exp(x/2)": lambda x: np.exp(x / 2),
    "tanh 2x": lambda x: np.tanh(2 * x),
    "exp(−x²)": lambda x: np.exp(-(x**2)),
    "abs x": np.abs,
    "a triangle wave": lambda x: np.arcsin(np.sin(1.3 * x)),
}
METHODS = {
    "Regressor": InfiniteWidthRegressor,
    "Matérn": lambda: GaussianProcessRegressor(ConstantKernel() * Matern(nu=2.5) + WhiteKernel(), normalize_y=True),
}


def scores(curve: str, n: int, seed: int) -> list[list[float]]:
    """Coverage and mean deviation at 3 < |x| < 5, after training on [−3, 3]. The noise is 0.1."""
    random = np.random.default_rng(seed)
    x, x_test = random.uniform(-3, 3, n), random.uniform(3, 5, 200) * random.choice([-1, 1], 200)
    y, y_test = (CURVES[curve](each) + 0.1 * random.normal(size=len(each)) for each in (x, x_test))
    predictions = [build().fit(x[:, None], y).predict(x_test[:, None], return_std=True) for build in METHODS.values()]
    return [[100 * coverage(each, y_test) for each in predictions], [std.mean() for _, std in predictions]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, default=[30, 100, 300])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    runs = [[scores(curve, n, seed) for n in options.sizes for seed in options.seeds] for curve in CURVES]
    means = np.mean(runs, axis=1).reshape(len(CURVES), -1)
    rows = [[name, *row] for name, row in zip([*CURVES, "All"], [*means.tolist(), means.mean(0).tolist()], strict=True)]
    header = ["Curve", *(f"{name}, {what}" for what in ("coverage", "deviation") for name in METHODS)]
    print_table("Up to a third of the range beyond the data", header, rows)


if __name__ == "__main__":
    main()
