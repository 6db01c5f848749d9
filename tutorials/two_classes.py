"""The arguments and the data that the two tutorials on Lee et al. share."""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits


def parse(description: str | None, output: str, sizes: dict[str, tuple[int, int, int]]) -> argparse.Namespace:
    """``sizes`` holds each size argument's quick, default and paper value."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    preset = parser.add_mutually_exclusive_group()
    preset.add_argument("--quick", action="store_true", help="tiny sizes, to check that the script runs")
    preset.add_argument("--paper", action="store_true", help="the paper's sizes, which call for a GPU")
    for name, (_, default, paper) in sizes.items():
        parser.add_argument(f"--{name}", type=int, help=f"default {default}, paper {paper}")
    parser.add_argument("--device", default="cpu", help="for example cuda")
    parser.add_argument("--data", type=Path, help="an .npz file with inputs x and labels y, or x_train and y_train")
    parser.add_argument("--classes", nargs=2, help="the two labels to keep, if the file has more")
    parser.add_argument("--output", default=output, help="where to save the picture")
    options, _ = parser.parse_known_args()
    for name, values in sizes.items():
        if getattr(options, name) is None:
            setattr(options, name, values[0 if options.quick else 2 if options.paper else 1])
    return options


def load(options: argparse.Namespace) -> tuple[torch.Tensor, ...]:
    """Standardised ``x_train, y_train, x_test, y_test`` with labels ±1. By default the digits 3 and 8."""
    if options.data is None:
        x, y = load_digits(return_X_y=True)
    else:
        try:
            with np.load(options.data) as data:
                suffix = "_train" if "x_train" in data else ""
                x, y = data[f"x{suffix}"].astype(float), data[f"y{suffix}"].ravel()
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise SystemExit(f"Cannot read {options.data}: {error}. Write it with numpy.savez(x=..., y=...).") from None
    wanted = options.classes or (["3", "8"] if options.data is None else None)
    if wanted and len(x) == len(y):
        is_kept = np.isin(y.astype(str), wanted)
        x, y = x[is_kept], y[is_kept]
    classes = np.unique(y)
    if len(classes) != 2 or len(x) != len(y):
        raise SystemExit(
            f"Need one of two labels a row; got {len(x)} rows and {len(y)} labels in {len(classes)} classes. "
            "--classes picks two of many."
        )
    if not 2 <= options.points < len(y):
        raise SystemExit(f"--points {options.points} must be from 2 to {len(y) - 1}, to leave a test row.")
    if not np.isfinite(x).all() or x.std() == 0:
        raise SystemExit("x must be finite and not constant. Drop or impute its missing values.")

    x = torch.tensor(x.reshape(len(x), -1), dtype=torch.get_default_dtype())
    y = torch.tensor(np.where(y == classes[0], -1, 1), dtype=x.dtype)
    # One row of each class goes first, so that even a tiny training set holds both.
    order = torch.randperm(len(y))
    firsts = torch.stack([order[y[order] == label][0] for label in (-1, 1)])
    order = torch.cat([firsts, order[~torch.isin(order, firsts)]])
    train, test = order[: options.points], order[options.points :][:500]
    x = x - x[train].mean(0)
    x = x / x[train].std()
    return tuple(part.to(options.device) for part in (x[train], y[train], x[test], y[test]))
