"""The estimators on many rows and on all of Fashion-MNIST, each job in a fresh process. The peer needs catboost."""

import argparse
import gzip
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from classification import Split, small_cnn
from measure import describe_machine, in_a_fresh_process, peak_bytes, print_table
from sklearn.datasets import make_friedman1
from sklearn.metrics import log_loss
from uci_data import load_split

from gp_deker.estimators import InfiniteWidthClassifier, InfiniteWidthRegressor
from gp_deker.metrics import log_likelihood


def regressor(x: np.ndarray, y: np.ndarray, test: np.ndarray, fresh: np.ndarray) -> str:
    model = InfiniteWidthRegressor(target_transform=None).fit(x, y)
    prediction = model.predict(test, return_std=True)
    error = np.sqrt(np.mean((prediction[0] - fresh) ** 2))
    return f"{model.route_}: RMSE {error:.3g}, log-likelihood {log_likelihood(prediction, fresh):.3f}"


def classifier(x: np.ndarray, y: np.ndarray, test: np.ndarray, fresh: np.ndarray) -> str:
    model = InfiniteWidthClassifier(progress=x.ndim > 2).fit(x, y)
    return f"{model.route_}: {in_words(model.predict_proba(test), fresh)}"


def cnn(x: np.ndarray, y: np.ndarray, test: np.ndarray, fresh: np.ndarray, steps: int) -> str:
    return in_words(small_cnn(Split(x[..., None], test[..., None], y, fresh), steps), fresh)


def in_words(probabilities: np.ndarray, labels: np.ndarray) -> str:
    shares = f"{np.mean(probabilities.argmax(1) == labels):.1%} right, {probabilities.max(1).mean():.1%} sure"
    return f"{shares}, log loss {log_loss(labels, probabilities):.3f}"


def catboost(x: np.ndarray, y: np.ndarray, test: np.ndarray, fresh: np.ndarray) -> str:
    from catboost import CatBoostRegressor

    model = CatBoostRegressor(verbose=0, allow_writing_files=False, thread_count=torch.get_num_threads()).fit(x, y)
    return f"RMSE {np.sqrt(np.mean((model.predict(test) - fresh) ** 2)):.3g}"


def friedman(rows: int, *, has_classes: bool) -> list[np.ndarray]:
    x, y = make_friedman1(rows + 2000, 10, noise=1.0, random_state=0)
    y = (y > y.mean()).astype(int) if has_classes else y
    return [x[:rows], y[:rows], x[rows:], y[rows:]]


def fashion(folder: Path) -> list[np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / f"{name}-ubyte.gz").read_bytes()), np.uint8, offset=header)

    parts = [(read(f"{each}-images-idx3", 16), read(f"{each}-labels-idx1", 8)) for each in ("train", "t10k")]
    return [each for images, labels in parts for each in (images.reshape(-1, 28, 28), labels)]


def measured(method: Callable[..., str], *data: object) -> list[object]:
    start = time.perf_counter()
    result = method(*data)
    return [result, round(time.perf_counter() - start, 1), peak_bytes() / 1e9]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uci", help="the folder of NAME.npz files")
    parser.add_argument("--sets", nargs="+", default=["protein", "power", "kin8nm", "naval"])
    parser.add_argument("--rows", nargs="+", type=int, default=[], help="sizes of Friedman's first function")
    parser.add_argument("--fashion", type=Path, help="the folder of Fashion-MNIST's four files")
    parser.add_argument("--cnn-steps", type=int, default=4000)
    options, jobs, rows = parser.parse_args(), [], []
    for name in options.sets if options.uci else []:
        jobs += [(name, method, load_split(options.uci, name, 0)) for method in (regressor, catboost)]
    for size in options.rows:
        jobs.append((size, regressor, friedman(size, has_classes=False)))
        jobs.append((size, classifier, friedman(size, has_classes=True)))
    if options.fashion:
        data = fashion(options.fashion)
        jobs += [("Fashion-MNIST", classifier, data), ("Fashion-MNIST", cnn, [*data, options.cnn_steps])]
    for name, method, data in jobs:
        rows.append([name, method.__name__, *in_a_fresh_process(measured, method, *data)])
        print(*rows[-1], flush=True)
    print_table(describe_machine("cpu"), ["Data", "Method", "Result", "Seconds", "Peak, GB"], rows)


if __name__ == "__main__":
    main()
