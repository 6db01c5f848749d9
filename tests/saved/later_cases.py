"""What commit a5916a1 can save, beside all that the first release could. ``cases.pin`` wrote these there."""

from functools import partial

import numpy as np
import torch
from botorch.sampling.pathwise import gen_kernel_features
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.priors import GammaPrior
from torch import nn

from gp_deker import DEKERKernel, EmpiricalNTKernel, GradientFlow, NNGPKernel, NTKernel, finite
from gp_deker.botorch import make_covar_module
from gp_deker.estimators import ImageWhitener, InfiniteWidthClassifier, InfiniteWidthRegressor

from ..modules.support import Residual
from ..support import GP
from . import cases
from .cases import TEST, Case, X, Y, kernel_case, model_case, moments, nudge, operator_case

LABELS = np.where(Y.median() < Y, "high", "low")
IMAGES = torch.arange(28 * 16, dtype=torch.float64).square().sin().view(28, 4, 4).numpy()


class Halved(nn.Module):
    def forward(self, x):
        return x / 2


class TwoReaders(nn.Module):
    """It has no positions, but two layers read the inputs."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.past = nn.Linear(3, 4), nn.Linear(4, 1), nn.Linear(3, 1, bias=False)

    def forward(self, x):
        return self.second(self.first(x).relu()) + self.past(x)


def with_skips():
    branch = Residual(nn.LayerNorm(4), nn.Softplus(), nn.Linear(4, 4, bias=False))
    return nn.Sequential(Halved(), nn.Linear(3, 4), branch, nn.ReLU(), Halved(), nn.Linear(4, 1))


def with_a_frozen_layer():
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 1))


def with_positions():
    first, branch = nn.Conv1d(1, 2, 3, padding=1), Residual(nn.ReLU(), nn.Conv1d(2, 2, 3, padding=1))
    head = nn.AvgPool1d(2, 1), nn.GELU(), nn.Flatten(), nn.Linear(4, 1)
    return nn.Sequential(nn.Unflatten(1, (1, 3)), first, branch, *head)


def ending_in_a_sum():
    return nn.Sequential(nn.Linear(3, 4), Residual(nn.ReLU(), nn.Linear(4, 4)))


def of_module(kind, module, **keywords):
    # Its weights are the same in every version of torch, and so are the variances that are read from them.
    built = module()
    norms = {id(each) for layer in built.modules() if isinstance(layer, nn.LayerNorm) for each in layer.parameters()}
    for place, each in enumerate(built.parameters()):
        if id(each) not in norms:
            each.data = (place + torch.arange(each.numel())).square().sin().view_as(each).to(each) / 2
    return kind.from_module(built, 3, **keywords)


MODULES = {
    "standard": partial(of_module, NTKernel, with_skips),
    "ntk": partial(of_module, NTKernel, with_skips, parameterization="ntk", weight_variance=1.5, bias_variance=0.2),
    "nngp without bias": partial(of_module, NNGPKernel, with_skips, bias_variance=0),
    "frozen": partial(of_module, NTKernel, with_a_frozen_layer),
    "two readers": partial(of_module, NTKernel, TwoReaders),
    "positions": partial(of_module, NTKernel, with_positions),
    "positions, ntk": partial(of_module, NTKernel, with_positions, parameterization="ntk"),
    "ending in a sum": partial(of_module, NNGPKernel, ending_in_a_sum),
}


def network_case(build_kernel, **keywords):
    return Case(
        lambda: finite.Network(build_kernel(), 3, 4, generator=torch.Generator().manual_seed(0), **keywords),
        lambda net: [net(TEST), finite.empirical_ntk(net, TEST), finite.empirical_nngp(net, TEST)],
        nudge,
    )


def classifier_case(kernel, x, tolerance=1e-8):
    return Case(
        lambda: InfiniteWidthClassifier(kernel(), max_iter=500),
        lambda classifier: [classifier.predict_proba(x[:6] / 2), classifier.left_out_proba_],
        lambda classifier: classifier.fit(x, LABELS),
        tolerance,
    )


def features_case(build_kernel):
    return Case(lambda: gen_kernel_features(build_kernel(), 3, 8), lambda features: [features(TEST)])


def table_case(targets, **keywords):
    rows = [[None if i == 4 else number, str(LABELS[i])] for i, number in enumerate(X[:, 0].tolist())]
    return Case(
        partial(InfiniteWidthRegressor, partial(NNGPKernel, 1), **keywords),
        lambda regressor: [regressor.predict_quantiles([*rows[3:5], [0.1, "high"], [3.0, "new"]], [0.1, 0.5])],
        lambda regressor: regressor.fit(rows, targets.numpy()),
        1e-9,
    )


def with_priors(build):
    return partial(build, bias_variance_prior=GammaPrior(2.0, 1.0), lengthscale_prior=GammaPrior(3.0, 2.0))


CASES = {
    **cases.CASES,
    **{f"module kernel, {name}": kernel_case(build) for name, build in MODULES.items()},
    **{f"module operator, {name}": operator_case(build) for name, build in MODULES.items()},
    **{f"module network, {name}": network_case(build) for name, build in MODULES.items()},
    "module kernel, priors": kernel_case(with_priors(MODULES["standard"])),
    "kernel on a sphere": kernel_case(partial(NTKernel, origin=0.5, constant_variance=True)),
    "operator of a series": operator_case(partial(NTKernel, 2, nn.functional.softplus)),
    "operator of a link": operator_case(partial(DEKERKernel, 2, "linear", "linear")),
    "kernel for BoTorch": kernel_case(partial(make_covar_module, 3)),
    "empirical kernel": Case(lambda: EmpiricalNTKernel(with_skips()), lambda kernel: [kernel(TEST).to_dense()]),
    "model, matrix-free sum": model_case(lambda: NTKernel(matrix_free=True) + MaternKernel()),
    "model of a module": model_case(lambda: ScaleKernel(MODULES["positions"]())),
    "flow of a module": Case(
        lambda: GradientFlow(GP(X, Y, MODULES["standard"](), noise=0.05), learning_rate=0.01, momentum=0.5),
        lambda flow: moments(flow(TEST, steps=7)),
        lambda flow: flow(TEST, steps=3).variance,
    ),
    "network without bias": network_case(partial(NNGPKernel, 2, "erf", bias_variance=0, active_dims=(0, 2))),
    "network of a fixed point": network_case(partial(NTKernel, float("inf"), constant_variance=True), depth=3),
    "linear network": network_case(partial(NTKernel, 0, residual=0.5, origin=0.2)),
    "linearized module": Case(
        lambda: finite.LinearizedNetwork(with_skips(), X, Y, learning_rate=0.1),
        lambda linearized: [linearized(TEST, 2.0)],
    ),
    "features of an nngp": features_case(partial(NNGPKernel, 2, residual=0.5, input_variance=0.3)),
    "features of a deker": features_case(DEKERKernel),
    "whitener": Case(ImageWhitener, lambda whitener: [whitener.transform(IMAGES)], lambda each: each.fit(IMAGES)),
    "classifier of a table": classifier_case(lambda: None, X.numpy()),
    "classifier of images": classifier_case(lambda: None, IMAGES, 1e-3),
    "classifier on a module": classifier_case(MODULES["positions"], X.numpy()),
    "classifier on a network": classifier_case(lambda: EmpiricalNTKernel(with_skips()), X.numpy()),
    "table regressor": table_case(Y.exp(), target_transform="log"),
    "table regressor, two targets": table_case(torch.stack([Y, X[:, 0]], dim=-1)),
}
