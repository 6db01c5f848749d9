"""The classifier on tables as pandas reads them, beside default CatBoost. An interrupted run resumes."""

import argparse
import time
from pathlib import Path
from statistics import geometric_mean

import pandas as pd
from measure import print_table
from results import ResultLog
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

from gp_deker.estimators import InfiniteWidthClassifier

METHODS = ("Classifier", "CatBoost")


def scores(method: str, path: Path, seed: int) -> dict[str, float]:
    """The target is the last column. Two thirds of each class train."""
    table = pd.read_csv(path)
    x, y = table.iloc[:, :-1], table.iloc[:, -1]
    if method == "CatBoost":
        from catboost import CatBoostClassifier

        text = list(x.select_dtypes(exclude="number"))
        x = x.fillna(dict.fromkeys(text, "missing"))
        model = CatBoostClassifier(cat_features=text, verbose=0, allow_writing_files=False)
    else:
        model = InfiniteWidthClassifier()
    x, x_test, y, y_test = train_test_split(x, y, test_size=1 / 3, stratify=y, random_state=seed)
    start = time.perf_counter()
    probabilities = model.fit(x, y).predict_proba(x_test)
    return {"seconds": time.perf_counter() - start, "log_loss": log_loss(y_test, probabilities, labels=model.classes_)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="CSV files whose last column is the target")
    parser.add_argument("--splits", nargs="+", type=int, default=[0])
    parser.add_argument("--results", default="results/class_tables.jsonl")
    options = parser.parse_args()
    log, rows, ratios = ResultLog(options.results), [], []
    for path in options.tables:
        for key in [(path.stem, seed, method) for method in METHODS for seed in options.splits]:
            if key not in log:
                log.add(key, scores(key[2], path, key[1]))
        ours, peer = (pd.DataFrame(log[path.stem, seed, each] for seed in options.splits).mean() for each in METHODS)
        ratios.append(ours.log_loss / peer.log_loss)
        rows.append([path.stem, ours.log_loss, peer.log_loss, ratios[-1], ours.seconds, peer.seconds])
    rows.append(["Geometric mean", "", "", geometric_mean(ratios), "", ""])
    print_table("Test log loss", ["Table", "Classifier", "CatBoost", "Ratio", "Seconds", "CatBoost's"], rows)


if __name__ == "__main__":
    main()
