"""How ``modules_format_1.pickle.xz`` was made: ``python -m tests.saved.module_cases FILE``."""

import lzma
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.priors import LogNormalPrior
from torch import nn

from gp_deker import EmpiricalNTKernel, NNGPKernel, NTKernel, finite
from gp_deker.estimators import ImageWhitener, InfiniteWidthClassifier, InfiniteWidthRegressor

from ..modules.support import SHAPE, ChannelNorm, Residual, mlp, pooling_net

ROWS = torch.arange(12 * 32, dtype=torch.float64).square().sin().view(12, 32)
IMAGES, LABELS = ROWS.view(12, 4, 8).numpy(), list("abc" * 4)
# It has a gap, text, and each row three times.
TABLE = [[None if i == 4 else number, LABELS[i]] for i, number in enumerate(ROWS[:, 0].tolist())] * 3


def every_layer():
    branch = Residual(ChannelNorm(3), nn.SiLU(), nn.Conv2d(3, 3, 3, padding=1, bias=False))
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), branch, *pooling_net()[1:])


def matrix(kernel):
    return kernel(ROWS).to_dense()


#: For each name, how to build the object and how to read it.
CASES = {
    "ntk": (
        lambda: NTKernel.from_module(
            every_layer(), SHAPE, ard_num_dims=2, bias_variance_prior=LogNormalPrior(0.0, 1.0)
        ),
        matrix,
    ),
    "nngp": (lambda: NNGPKernel.from_module(mlp(), SHAPE, weight_variance=2, parameterization="ntk"), matrix),
    "empirical": (lambda: EmpiricalNTKernel(pooling_net(), SHAPE), matrix),
    "network": (lambda: finite.Network(NTKernel.from_module(every_layer(), SHAPE), 32, 4), lambda each: each(ROWS)),
    "whitener": (lambda: ImageWhitener().fit(IMAGES), lambda each: each.transform(IMAGES)),
    "image classifier": (lambda: InfiniteWidthClassifier().fit(IMAGES, LABELS), lambda c: c.predict_proba(IMAGES**2)),
    "table classifier": (
        lambda: InfiniteWidthClassifier().fit(IMAGES[:, 0], LABELS),
        lambda each: each.predict_proba(IMAGES[:, 1]),
    ),
    "regressor in format 3": (
        lambda: InfiniteWidthRegressor(target_transform="log").fit(TABLE, (ROWS[:, :3].T.ravel() / 2).exp().numpy()),
        lambda each: each.predict_quantiles([*TABLE[3:5], [0.1, "a"], [3.0, "new"]], [0.1, 0.5]),
    ),
}


@torch.no_grad()
def values(name, saved):
    return np.asarray(CASES[name][1](saved))


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    objects = {name: build() for name, (build, _) in CASES.items()}
    entries = {
        name: {
            "pickle": pickle.dumps(each),
            "state_dict": each.state_dict() if isinstance(each, Kernel) else None,
            "values": values(name, each),
        }
        for name, each in objects.items()
    }
    with Path(sys.argv[1]).open("xb") as file:
        file.write(lzma.compress(pickle.dumps(entries)))
