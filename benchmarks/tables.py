"""The regressor on tables as pandas reads them, beside CatBoost and a quantile forest. An interrupted run resumes."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from measure import print_table
from results import ResultLog
from scipy.stats import gmean, norm

from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.metrics import coverage, crps

QUANTILES = np.arange(1, 100) / 100
#: The ends of the 95% interval come last.
ASKED = np.array([*QUANTILES, 0.025, 0.975])
LEVELS = (50, 80, 95)


class Split(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    x_test: pd.DataFrame
    y_test: np.ndarray


class Forecast(NamedTuple):
    mean: np.ndarray
    quantiles: np.ndarray


def load(path: Path, seed: int) -> Split:
    """The target is the last column. 70% of the rows train and the others test, at most 1000 of each."""
    table = pd.read_csv(path)
    rows, size = np.random.default_rng(seed).permutation(len(table)), min(1000, int(0.7 * len(table)))
    train, test = table.iloc[rows[:size]], table.iloc[rows[size : size + 1000]]
    return Split(train.iloc[:, :-1], train.iloc[:, -1].to_numpy(), test.iloc[:, :-1], test.iloc[:, -1].to_numpy())


def regressor(split: Split) -> Forecast:
    model = InfiniteWidthRegressor().fit(split.x, split.y)
    return Forecast(model.predict(split.x_test), model.predict_quantiles(split.x_test, ASKED))


def catboost(split: Split) -> Forecast:
    """With its own treatment of categories. A fifth of the rows choose the number of trees for a fit on all."""
    from catboost import CatBoostRegressor

    text, part = list(split.x.select_dtypes(exclude="number")), len(split.y) // 5
    x, x_test = (each.fillna(dict.fromkeys(text, "missing")) for each in (split.x, split.x_test))
    options = {"loss_function": "RMSEWithUncertainty", "cat_features": text, "verbose": 0, "allow_writing_files": False}
    trial = CatBoostRegressor(2000, 0.03, early_stopping_rounds=100, **options)
    trial.fit(x[part:], split.y[part:], eval_set=(x[:part], split.y[:part]))
    mean, variance = CatBoostRegressor(trial.tree_count_, 0.03, **options).fit(x, split.y).predict(x_test).T
    return Forecast(mean, norm.ppf(ASKED, mean[:, None], np.sqrt(variance)[:, None]))


def forest(split: Split) -> Forecast:
    from quantile_forest import RandomForestQuantileRegressor

    x = pd.get_dummies(split.x, dtype=float)
    x_test = pd.get_dummies(split.x_test, dtype=float).reindex(columns=x.columns, fill_value=0.0)
    x, x_test = x.fillna(x.median()), x_test.fillna(x.median())
    model = RandomForestQuantileRegressor(200, random_state=0).fit(x, split.y)
    return Forecast(model.predict(x_test, "mean"), model.predict(x_test, ASKED.tolist()))


METHODS = {"Regressor": regressor, "CatBoost": catboost, "Quantile forest": forest}


def scores(method: str, split: Split) -> dict[str, float]:
    start = time.perf_counter()
    (mean, quantiles), y, unit = METHODS[method](split), split.y_test, split.y.std()
    return {
        "seconds": time.perf_counter() - start,
        "crps": crps(quantiles[:, : len(QUANTILES)], y, quantiles=QUANTILES) / unit,
        "rmse": np.sqrt(np.mean((mean - y) ** 2)) / unit,
        **{f"{level}%": 100 * coverage(quantiles, y, level / 100, quantiles=ASKED) for level in LEVELS},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="CSV files whose last column is the target")
    parser.add_argument("--splits", nargs="+", type=int, default=list(range(3)))
    parser.add_argument("--results", default="results/tables.jsonl")
    options = parser.parse_args()
    log, means = ResultLog(options.results), {}
    for path in options.tables:
        for method in METHODS:
            for seed in options.splits:
                if (path.stem, seed, method) not in log:
                    log.add((path.stem, seed, method), scores(method, load(path, seed)))
            means[method, path.stem] = pd.DataFrame(log[path.stem, seed, method] for seed in options.splits).mean()
    runs = pd.DataFrame(means).T
    ours, trees = runs.loc["Regressor"], runs.drop("Regressor", level=0).groupby(level=1, sort=False).min()
    errors = runs["crps"].unstack(0).loc[ours.index, list(METHODS)]
    errors[["CRPS ratio", "RMSE ratio"]] = (ratios := ours / trees)[["crps", "rmse"]]
    rows = [*errors.itertuples(), ["Geometric mean", *[""] * len(METHODS), *gmean(ratios[["crps", "rmse"]])]]
    print_table("CRPS over the training targets' deviation, and ratios to the better tree", ["Table", *errors], rows)
    averages = runs.groupby(level=0, sort=False).mean().drop(columns=["crps", "rmse"])
    print_table("Time and coverage, on average", ["Method", *averages], list(averages.itertuples()))


if __name__ == "__main__":
    main()
