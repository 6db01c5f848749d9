"""Fitting on the matrix-free operator, against the dense results."""

import copy
import math

import gpytorch
import pytest
import torch
from gpytorch import settings
from linear_operator.utils.warnings import NumericalWarning
from sklearn.exceptions import ConvergenceWarning

from gp_deker import NNGPKernel, fit
from gp_deker._fitting.likelihood import evidence
from gp_deker._fitting.stochastic import LogDensity

from ..support import (
    regression,
)


@pytest.mark.parametrize("outputs", [(), (2,)])
def test_the_estimated_likelihood_is_within_its_error(outputs, iterative):
    model = regression(200, NNGPKernel(1, ard_num_dims=3, matrix_free=True), outputs=outputs).train()
    density = LogDensity()
    density.on_subset = False
    estimate, exact = evidence(model, density).data, evidence(model).data
    assert 0 < density.standard_error < 3
    assert abs(estimate - exact) < 4 * density.standard_error
    # A slope's standard error is at most √(n/2) for each output, over √32 probes.
    for one, two in zip(
        *(torch.autograd.grad(each, list(model.parameters())) for each in (estimate, exact)), strict=True
    ):
        assert (one - two).abs().max() < 4 * math.prod(outputs) * math.sqrt(200 / 2 / 32)


def test_fit_ends_within_a_nat_of_the_exact_optimum(iterative):
    model = regression(240, NNGPKernel(1, ard_num_dims=3, matrix_free=True), mean=gpytorch.means.ConstantMean())
    stored = copy.deepcopy(model)
    stored.covar_module.base_kernel.matrix_free = False
    result, best = fit(model, progress=False), fit(stored, progress=False)
    reached = evidence(model.train()).data.item()
    assert result.converged
    assert reached > best.log_marginal_likelihood - 1
    assert abs(result.log_marginal_likelihood - reached) < 4 * result.standard_error
    assert best.standard_error == 0


def test_fit_keeps_the_subsets_result_when_solves_fail(iterative):
    model = regression(90, NNGPKernel(1, matrix_free=True), noise=1.0)
    with (
        settings.max_cg_iterations(2),
        pytest.warns(NumericalWarning, match="did not converge"),
        pytest.warns(ConvergenceWarning, match="those of a subset"),
    ):
        assert not fit(model, progress=False).converged
    assert model.likelihood.noise < 0.5
