"""How much of a curve lies in the 95% band, in a gap in the middle of one-dimensional data."""

import warnings

import gpytorch
import numpy as np
import torch
from extrapolation import CURVES
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from measure import print_table
from sklearn.exceptions import ConvergenceWarning

from gp_deker import NTKernel, fit
from gp_deker.metrics import coverage

NAMES = ["sin 1.5x", "sin 3x", "x/2 + sin 2x", "x sin x", "exp(−x²)", "a triangle wave"]
KERNELS = {
    "Matérn-5/2": lambda: ScaleKernel(MaternKernel()),
    "NTK": lambda: ScaleKernel(NTKernel()),
    "NTK, constant variance": lambda: ScaleKernel(NTKernel(constant_variance=True)),
    "NTK + Matérn-5/2": lambda: ScaleKernel(NTKernel()) + ScaleKernel(MaternKernel()),
}


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor, y: torch.Tensor, kernel: Kernel) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def scores(kernel: str, curve: str, seed: int) -> list[float]:
    """Coverage, RMSE and mean deviation at |x| < 1, from 50 points at 1 < |x| < 3 with noise 0.1."""
    random = np.random.default_rng(seed)
    x, gap = random.uniform(1, 3, 50) * random.choice([-1, 1], 50), np.linspace(-1, 1, 41)
    y, truth = torch.tensor(CURVES[curve](x) + 0.1 * random.normal(size=50)), torch.tensor(CURVES[curve](gap))
    model = Model(torch.tensor(x), y, KERNELS[kernel]()).double()
    fit(model, progress=False)
    with torch.no_grad():
        band = model(torch.tensor(gap))
    return [
        100 * coverage(band, truth).item(),
        (band.mean - truth).square().mean().sqrt().item(),
        band.stddev.mean().item(),
    ]


def main() -> None:
    warnings.simplefilter("ignore", ConvergenceWarning)
    rows = []
    for kernel in KERNELS:
        runs = np.array([scores(kernel, curve, seed) for seed, curve in enumerate(2 * NAMES)])
        rows.append([kernel, *runs.mean(0)])
    print_table("In the gap", ["Kernel", "Coverage", "RMSE", "Deviation"], rows)


if __name__ == "__main__":
    main()
