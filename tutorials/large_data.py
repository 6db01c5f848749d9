"""
Large data
==========

One model without its kernel matrix, and the regressor's four routes, on data of any size.

Run it with python, or with ``torchrun --nproc-per-node=2`` to share the matrix-free products between two processes.
"""

import argparse
import time

import gpytorch
import torch
from gpytorch.kernels import ScaleKernel
from matplotlib import pyplot

from gp_deker import GradientFlow, NNGPKernel, fit
from gp_deker.distributed import shared_tiles
from gp_deker.estimators import InfiniteWidthRegressor
from gp_deker.metrics import log_likelihood
from gp_deker.plotting import plot_reliability

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--n", type=int, default=2000, help="the number of training rows")
parser.add_argument("--quick", action="store_true", help="few rows, to check that it runs")
parser.add_argument("--output", default="large_data.png", help="where to save the picture")
options, _ = parser.parse_known_args()
n = 90 if options.quick else options.n

# %%
# Every process draws the same data.
torch.manual_seed(0)
x = torch.randn(n + 200, 4, dtype=torch.float64)
y = x[:, 0].sin() + x[:, 1].abs() * x[:, 2] + 0.1 * torch.randn(len(x))
x_train, y_train, x_test, y_test = x[:n], y[:n], x[n:], y[n:]


# %%
# The keyword is the only change to a stock model.
class Model(gpytorch.models.ExactGP):
    def __init__(self) -> None:
        super().__init__(x_train, y_train, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(NNGPKernel(depth=1, ard_num_dims=4, matrix_free=True))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


# %%
# Variances are computed when they are read, so every process reads them inside the block.
model = Model().double()
with shared_tiles() as rank:
    result = fit(model, progress=rank == 0)
    with torch.no_grad():
        score = log_likelihood(model.likelihood(model(x_test)), y_test)
        flow = GradientFlow(model)
        early_error = (flow(x_test, t=10.0).mean - y_test).square().mean().sqrt()
if rank > 0:
    raise SystemExit(0)
print(f"log marginal likelihood {result.log_marginal_likelihood:.1f} ± {result.standard_error:.1f}")
print(f"test log-likelihood {score:.3f}")
print(f"test RMSE at t = 10: {early_error:.3f}, with a Lanczos error of about {flow.error_estimate:.0e}")

# %%
# The regressor fits hyperparameters on a subset, and then predicts from all rows by the route it is given.
ax = pyplot.subplots(figsize=(4, 4), layout="constrained")[1]
for route in ("exact", "matrix_free", "sparse", "neighbors"):
    regressor = InfiniteWidthRegressor(
        NNGPKernel(depth=1, ard_num_dims=4), route=route, subset_size=n // 3, num_inducing=n // 5
    )
    start = time.perf_counter()
    prediction = regressor.fit(x_train.numpy(), y_train.numpy()).predict(x_test.numpy(), return_std=True)
    seconds = time.perf_counter() - start
    print(f"{route:12} test log-likelihood {log_likelihood(prediction, y_test):.3f} in {seconds:.1f} s")
    plot_reliability(prediction, y_test, label=route, ax=ax)
ax.figure.savefig(options.output, dpi=120)
print(f"Saved {options.output}")
