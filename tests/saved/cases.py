"""Things that users save, built through the public names alone, and what to read from each.

To pin a release, put its package first on the path, and call ``pin`` with a new file and the cases that it can build.
"""

import lzma
import math
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gpytorch
import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import InducingPointKernel, MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean
from gpytorch.priors import GammaPrior

from gp_deker import DEKERKernel, GradientFlow, NNGPKernel, NTKernel, activations, families, finite, fit
from gp_deker.estimators import InfiniteWidthRegressor

from ..support import GP

_ROWS = torch.arange(1, 97, dtype=torch.float64).square().sin().view(32, 3)
X, TEST = _ROWS[:28], torch.cat([_ROWS[28:], _ROWS[:1], 0 * _ROWS[:1]])
Y = (2 * X[:, 0]).sin() + X[:, 1].abs() + 0.1 * (50 * X[:, 2]).sin()


class Case(NamedTuple):
    build: Callable
    read: Callable
    #: Fits or uses the new object, which fills its caches.
    use: Callable = lambda built: None
    tolerance: float = 1e-10


def nudge(module):
    for position, parameter in enumerate(module.parameters()):
        parameter.data += 0.2 * (position + torch.arange(parameter.numel())).cos().view_as(parameter)


def moments(distribution):
    return distribution.mean, distribution.covariance_matrix


def kernel_case(build, **keywords):
    return Case(build, lambda kernel: [kernel(TEST).to_dense()], nudge, **keywords)


def model_case(build_kernel, cholesky_size=800, **keywords):
    def read(model):
        with gpytorch.settings.max_cholesky_size(cholesky_size):
            return moments(model.eval()(TEST))

    def use(model):
        nudge(model)
        read(model)

    return Case(lambda: GP(X, Y, build_kernel(), noise=0.05, mean=ConstantMean()), read, use, **keywords)


def predicted(model):
    model.eval()(TEST)
    return model


def sparse_model():
    model = GP(X, Y, NNGPKernel(), noise=0.05)
    model.covar_module = InducingPointKernel(ScaleKernel(model.covar_module), X[:5].clone(), model.likelihood)
    return model


def operator_case(build):
    def evaluated():
        lazy = ScaleKernel(build(matrix_free=True))(TEST[:3], TEST[2:]), build(matrix_free=True)(TEST)
        return [(each, each.evaluate_kernel()) for each in lazy]

    return Case(evaluated, lambda pairs: [each @ torch.eye(each.size(-1)) for pair in pairs for each in pair])


def regressor_case(repeats=0, tolerance=1e-9, **keywords):
    x, y = (torch.cat([each, each[:repeats]]).numpy() for each in (X, Y))

    def read(regressor):
        test = TEST.numpy()
        timed = () if regressor.route_ == "sparse" else regressor.predict(test, return_std=True, t=5.0)
        return [
            *regressor.predict(test, return_std=True),
            *regressor.predict(test, return_cov=True, include_noise=False),
            *timed,
            regressor.model_(regressor.standardize(test)).mean,
            list(regressor.relevances_.values()),
        ]

    return Case(
        partial(InfiniteWidthRegressor, num_inducing=8, **keywords),
        read,
        lambda regressor: read(regressor.fit(x, y + 0.1 * np.cos(np.arange(len(y))))),
        tolerance,
    )


def network(**keywords):
    return finite.Network(ScaleKernel(NTKernel(2, **keywords)), 3, 4, generator=torch.Generator().manual_seed(0))


STRUCTURES = {
    "nngp": partial(NNGPKernel, ard_num_dims=3),
    "linear": partial(NNGPKernel, 0),
    "ntk without bias": partial(NTKernel, 2, activations.LeakyReLU(0.2), bias_variance=0),
    "ntk with skips": partial(NTKernel, 2, "erf", residual=0.5, input_variance=0.3),
    "nngp with skips alone": partial(NNGPKernel, 2, "gelu", residual=0.5, bias_variance=0),
    "nngp fixed point": partial(NNGPKernel, math.inf, "tanh"),
    "ntk fixed point": partial(NTKernel, math.inf, residual=0.3),
    "deker": partial(DEKERKernel, ard_num_dims=3),
    "deker without updates": partial(DEKERKernel, 0),
    "deker without bias": partial(DEKERKernel, 3, "erf", "rbf", bias_variance=0),
    "deker fixed point": partial(DEKERKernel, math.inf, "bernoulli", "erf"),
}
KERNELS = STRUCTURES | {
    **{name: partial(NTKernel, 1, name) for name in ("abs", "identity", "sin", "sigmoid")},
    "series": partial(NTKernel, 2, torch.nn.functional.softplus),
    "series of a module": partial(NNGPKernel, 1, activations.Elementwise(torch.nn.SiLU(), terms=32)),
    "canonical link": partial(DEKERKernel, 2, activations.GELU(), "linear"),
    "linear family": partial(DEKERKernel, 2, "linear", "zero"),
    "batch": partial(NTKernel, batch_shape=(2,), active_dims=(0, 2)),
    "one active column": partial(NTKernel, active_dims=0),
    "priors": partial(NNGPKernel, weight_variance_prior=GammaPrior(2.0, 1.0), lengthscale_constraint=Interval(0.5, 4)),
}
CASES = {
    **{f"kernel, {name}": kernel_case(build) for name, build in KERNELS.items()},
    **{f"operator, {name}": operator_case(build) for name, build in STRUCTURES.items()},
    # The release summed a series for these, which is off by up to the tolerance.
    "kernel, torch.relu": kernel_case(partial(NNGPKernel, 2, torch.relu), tolerance=1e-2),
    "kernel, nn.Tanh": kernel_case(partial(NNGPKernel, math.inf, torch.nn.Tanh()), tolerance=2e-6),
    "kernel, link of torch.erf": kernel_case(lambda: DEKERKernel(1, families.CanonicalLink(torch.erf)), tolerance=1e-6),
    "model": model_case(lambda: ScaleKernel(NNGPKernel(ard_num_dims=3))),
    "model, sum": model_case(lambda: ScaleKernel(NTKernel(active_dims=(0, 1))) + DEKERKernel(math.inf)),
    "model, matrix-free": model_case(lambda: ScaleKernel(NTKernel(matrix_free=True)), 0, tolerance=1e-5),
    "model, inducing points": Case(sparse_model, lambda model: moments(model.eval()(TEST)), predicted),
    "fantasy model": Case(
        lambda: predicted(GP(X[2:], Y[2:], NTKernel(), noise=0.05)).get_fantasy_model(X[:2], Y[:2]),
        lambda model: moments(model(TEST)),
    ),
    "prediction": Case(lambda: GP(X, Y, NTKernel(), noise=0.05).eval()(TEST), moments),
    "flow": Case(
        lambda: GradientFlow(GP(X, Y, ScaleKernel(NTKernel()), noise=0.05), learning_rate=0.5, noise=0.1),
        lambda flow: moments(flow(TEST, 3.0)),
        lambda flow: flow(TEST, 1.0).variance,
    ),
    "fit result": Case(
        lambda: fit(GP(X, Y, NNGPKernel(1)), progress=False), lambda result: [result.log_marginal_likelihood]
    ),
    "report": Case(lambda: DEKERKernel(math.inf).inspect_fixed_point(X), lambda report: [report.jump]),
    "pair": Case(lambda: activations.GaussianPair(X[0].abs(), X[1].abs(), X[2].abs()), lambda pair: [pair.angle]),
    "network": Case(
        partial(network, residual=0.5, input_variance=0.3),
        lambda net: [net(TEST), finite.empirical_ntk(net, TEST), finite.empirical_nngp(net, TEST)],
        nudge,
    ),
    "linearized network": Case(
        lambda: finite.LinearizedNetwork(network(activation="erf"), X, Y),
        lambda linearized: [linearized(TEST, 2.0), *linearized.weight_change(2.0).values()],
    ),
    "regressor": regressor_case(),
    "regressor, repeats": regressor_case(12, kernel=NNGPKernel(1) + MaternKernel(active_dims=(1,))),
    "regressor, matrix-free": regressor_case(3, 1e-5, kernel=NTKernel, route="matrix_free"),
    "regressor, sparse": regressor_case(12, kernel=DEKERKernel, route="sparse"),
    "regressor, uncalibrated": regressor_case(kernel=NNGPKernel(1, active_dims=(0, 1)), calibrate=False),
}


def as_arrays(values):
    return [np.asarray(each.detach() if isinstance(each, torch.Tensor) else each) for each in values]


def pin(path, cases):
    torch.set_default_dtype(torch.float64)
    saved = {}
    for name, case in cases.items():
        torch.manual_seed(0)
        built = case.build()
        case.use(built)
        state = built.state_dict() if isinstance(built, torch.nn.Module) else None
        saved[name] = {"pickle": pickle.dumps(built), "state_dict": state, "values": as_arrays(case.read(built))}
    Path(path).write_bytes(lzma.compress(pickle.dumps(saved)))
