"""Both estimators' time beside default CatBoost's, on 1,000 rows of 10 columns. It needs catboost."""

import pickle
from functools import partial

from catboost import CatBoostClassifier, CatBoostRegressor
from measure import describe_machine, medians, print_table
from sklearn.datasets import make_friedman1

from gp_deker.estimators import InfiniteWidthClassifier, InfiniteWidthRegressor


def compare(draw):
    x, y = make_friedman1(1001, 10, noise=1.0, random_state=draw)
    x, y, new = x[:-1], y[:-1], x[-1:]
    quiet = {"verbose": 0, "allow_writing_files": False}
    for ours, peer, target in [
        (InfiniteWidthRegressor(), CatBoostRegressor(**quiet), y),
        (InfiniteWidthClassifier(), CatBoostClassifier(**quiet), y > y.mean()),
    ]:
        times = medians({"ours": partial(ours.fit, x, target), "peer": partial(peer.fit, x, target)}, rounds=3)
        predict = getattr(ours, "predict_proba", partial(ours.predict, return_std=True))
        one_row = medians({"mean": partial(ours.predict, new), "all": partial(predict, new)}, rounds=30)
        costs = [
            times["ours"],
            times["peer"],
            times["ours"] / times["peer"],
            *(1000 * each for each in one_row.values()),
        ]
        yield [type(ours).__name__, *costs, len(pickle.dumps(ours)) / 1e6]


if __name__ == "__main__":
    # The number of iterations varies with the data, so each estimator's worst ratio of five is shown.
    rows = [max(draws, key=lambda row: row[3]) for draws in zip(*map(compare, range(5)), strict=True)]
    print(describe_machine("cpu"))
    header = ["Estimator", "Fit, s", "CatBoost's, s", "Ratio", "One row, ms", "With its uncertainty", "Pickle, MB"]
    print_table("Friedman's first function", header, rows)
