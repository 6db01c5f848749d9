"""Three infinite-width kernels in a stock ExactGP on the diabetes data, and a prediction during training."""

# %%
import argparse
import math

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, fit
from gp_deker.plotting import plot_bands

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", default="quickstart.png", help="where to save the picture")
options, _ = parser.parse_known_args()
torch.set_default_dtype(torch.float64)

# %% The inputs are centred, since these kernels are not stationary. The targets keep their own units.
x_train, x_test, y_train, y_test = map(
    torch.as_tensor, train_test_split(*load_diabetes(return_X_y=True, scaled=False), test_size=0.25, random_state=0)
)
centre, spread = x_train.mean(0), x_train.std(0)
x_train, x_test = (x_train - centre) / spread, (x_test - centre) / spread


# %% The model is plain GPyTorch.
class Model(gpytorch.models.ExactGP):
    def __init__(self, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(x_train, y_train, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(kernel)

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


# %% Fit each kernel by marginal likelihood.
kernels = {"Matérn": MaternKernel, "NNGP": NNGPKernel, "NTK": NTKernel, "DEKER": DEKERKernel}
models = {name: Model(kernel(ard_num_dims=x_train.size(-1))) for name, kernel in kernels.items()}
for model in models.values():
    fit(model)

print(f"{'kernel':8}{'test RMSE':>12}{'log-likelihood':>16}{'95% coverage':>14}")
for name, model in models.items():
    with torch.no_grad():
        predictive = model.likelihood(model(x_test))
    error = predictive.mean - y_test
    log_likelihood = torch.distributions.Normal(0, predictive.stddev).log_prob(error).mean()
    coverage = (error.abs() < 1.96 * predictive.stddev).double().mean()
    print(f"{name:8}{error.square().mean().sqrt():12.2f}{log_likelihood:16.3f}{coverage:14.1%}")

# %% What would an ensemble of the NNGP's networks predict for an average patient as it trains on all its layers?
BMI = 2
patients = torch.zeros(60, x_train.size(-1))
patients[:, BMI] = torch.linspace(x_train[:, BMI].min(), x_train[:, BMI].max(), 60)
flow = GradientFlow(models["NNGP"])
# Time is counted in units of the fastest mode's time constant.
times = torch.tensor([0, 3, 30, math.inf]) * flow.max_learning_rate / 2
with torch.no_grad():
    latent = flow(patients, times)
    observed = models["NNGP"].likelihood(latent)

bmi = patients[:, BMI] * spread[BMI] + centre[BMI]
axes = plot_bands(bmi, observed, color="0.6", label="95% of observations")
plot_bands(bmi, latent, titles=[f"t = {t:.2g}" for t in times.tolist()], label="95% of networks", axes=axes)
axes[-1].legend(loc="lower right")
for ax in axes:
    ax.scatter(x_train[:, BMI] * spread[BMI] + centre[BMI], y_train, s=3, color="0.5", zorder=0)
    ax.set_xlabel("body mass index")
axes[0].set_ylabel("disease progression")
axes[0].figure.savefig(options.output, dpi=120)
print(f"Saved {options.output}")
