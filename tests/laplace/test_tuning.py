"""The prior precision and the noise that a fit chooses, on data whose truth is known."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, nll_loss

from gp_deker import LinearizedLaplace
from gp_deker.metrics import coverage, log_likelihood

from ..support import assert_matches
from .support import trained


def classes(rows):
    x = torch.randn(rows, 6)
    return x, torch.distributions.Categorical(logits=2 * x[:, :3]).sample()


def losses(net, training, held_out=None):
    (x, y), laplace = classes(3000), LinearizedLaplace(net, "classification").fit(*training, held_out=held_out)
    return cross_entropy(net(x), y).item(), nll_loss(laplace.predict_proba(x).log(), y).item(), laplace


@pytest.mark.parametrize("has_held_out", [False, True])
def test_an_overconfident_classifier_is_mended(has_held_out):
    training = classes(200)
    own, ours, _ = losses(trained(*training, steps=400), training, classes(200) if has_held_out else None)
    assert own > 1.5
    assert ours < 0.5 * own


def test_held_out_rows_mend_what_a_last_layer_cannot():
    net, training = trained(*classes(300), steps=200, width=16, decay=0.01), classes(3000)
    calibrated = losses(net, training, None)[0]
    with torch.no_grad():
        for each in net[-1].parameters():
            each *= 3
    net[:-1].requires_grad_(False)
    own, ours, _ = losses(net, training, classes(500))
    assert ours < calibrated + 0.03 < own - 0.2


@pytest.mark.parametrize("has_held_out", [False, True])
@pytest.mark.parametrize("width", [16, 256])
def test_a_calibrated_classifier_is_no_worse_and_still_doubts_far_away(width, has_held_out):
    training = classes(300)
    net = trained(*training, steps=200, width=width, decay=0.01)
    own, ours, laplace = losses(net, training, classes(1000) if has_held_out else None)
    x, y = classes(3000)
    by_temperature = [cross_entropy(net(x) / each, y) for each in (1, 0.8, 0.9, 1.1, 1.2)]
    assert by_temperature[0] < min(by_temperature) + 0.01
    assert ours < own + 0.005
    far = 10 * torch.randn(200, 6)
    assert laplace.predict_proba(far).amax(1).mean() < net(far).softmax(1).amax(1).mean() - 1e-3


def test_the_evidence_finds_the_prior_and_the_noise_of_a_linear_model():
    x, module = torch.randn(3000, 300), nn.Linear(300, 1, bias=False)
    y = x @ (0.5 * torch.randn(300, 1)) + 2 * torch.randn(3000, 1)
    module.weight.data = torch.linalg.solve(x.T @ x / 4 + 4 * torch.eye(300), x.T @ y / 4).T
    for options in ({}, {"noise": 4.0}, {"prior_precision": 4.0}):
        laplace = LinearizedLaplace(module, "regression", **options).fit(x, y)
        assert laplace.prior_precision_ == pytest.approx(4, rel=0.3)
        assert laplace.noise_.item() == pytest.approx(4, rel=0.15)
        assert all(getattr(laplace, f"{name}_") == value for name, value in options.items())


def curves(rows):
    x = torch.randn(rows, 2)
    return x, torch.stack([(2 * x[:, 0]).sin(), x[:, 1].abs()], 1) + torch.tensor([0.05, 0.5]) * torch.randn(rows, 2)


@pytest.mark.parametrize("has_held_out", [False, True])
def test_each_output_gets_its_own_noise_and_its_intervals_cover(has_held_out):
    training, (x, y) = curves(400), curves(3000)
    laplace = LinearizedLaplace(trained(*training, steps=600), "regression")
    prediction = laplace.fit(*training, held_out=curves(400) if has_held_out else None).predict(x)
    # The network's own errors are shared between the noise and the weights' variance.
    assert (laplace.noise_.sqrt() > 0.8 * torch.tensor([0.05, 0.5])).all()
    assert (laplace.noise_.sqrt() < 1.1 * (prediction.mean - y).std(0)).all()
    assert coverage(prediction, y).tolist() == pytest.approx([0.95, 0.95], abs=0.03)
    assert (laplace.predict(torch.full((1, 2), 8.0)).variance[0, 0] > 5 * prediction.variance[:, 0].median()).all()


@pytest.mark.parametrize("unit", [1e-9, 1e9])
@pytest.mark.parametrize("has_held_out", [False, True])
def test_the_targets_unit_changes_nothing(unit, has_held_out):
    x, y = curves(90)
    net, results = trained(x[:60], y[:60, :1], steps=100), []
    for scale in (1.0, unit):
        scaled = nn.Sequential(net, nn.Linear(1, 1, bias=False).requires_grad_(False))
        scaled[1].weight.fill_(scale)
        held_out = (x[60:], scale * y[60:, 0]) if has_held_out else None
        prediction = (
            LinearizedLaplace(scaled, "regression").fit(x[:60], scale * y[:60, 0], held_out=held_out).predict(x)
        )
        results.append(prediction.stddev / scale)
    assert_matches(*results, 1e-6)
    assert_matches(log_likelihood(prediction, unit * y[:, 0]), prediction.log_prob(unit * y[:, :1]).mean())


@pytest.mark.parametrize("rows", [1, 30])
@pytest.mark.parametrize("weight", [0.0, 1.0])
def test_targets_that_the_network_gives_exactly(weight, rows):
    module, x = nn.Linear(2, 2, bias=False), torch.randn(rows, 2)
    nn.init.constant_(module.weight, weight)
    for held_out in (None, (x, module(x))):
        deviation = LinearizedLaplace(module, "regression").fit(x, module(x), held_out=held_out).predict(x).stddev
        assert ((deviation > 0) & (deviation < 1e-3)).all()
