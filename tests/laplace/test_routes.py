"""Each route against the dense formula and a peer, and the choice between them."""

import json

import pytest
import torch
from torch import nn

from gp_deker import LinearizedLaplace
from gp_deker._jacobians import differentiator
from gp_deker._laplace import curvature, examples
from gp_deker._support import memory

from ..finite.test_own_modules import MODULES, jacobian, mlp
from ..support import LargestTensor, assert_matches
from . import peer
from .support import blocks_of, dense_covariance, outputs_by_row

ROUTES = ["function_space", "weight_space", "low_rank"]


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
@pytest.mark.parametrize("name", MODULES)
def test_every_route_is_the_dense_formula(name, likelihood, monkeypatch):
    monkeypatch.setattr(differentiator, "_GRADIENTS_IN_A_BLOCK", 12)
    build, shape = MODULES[name]
    module, x, x_new = build(), torch.randn(7, *shape), torch.randn(3, *shape)
    if name == "attention":
        module = nn.Sequential(module, nn.Flatten())
    outputs = outputs_by_row(module, torch.cat([x, x_new]))
    noise = 0.1 + torch.rand(outputs.size(1)) if likelihood == "regression" else None
    y = torch.randint(2, (7,)) if noise is None else torch.randn(7, outputs.size(1))
    expected = dense_covariance(module, x, x_new, 0.6, noise)
    for route in ROUTES:
        laplace = LinearizedLaplace(module, likelihood, prior_precision=0.6, noise=noise, route=route).fit(x, y)
        prediction = laplace.predict(x_new)
        assert laplace.route_ == route
        assert_matches(prediction.mean, outputs[7:])
        assert_matches(laplace.covariance(x_new), expected, 1e-8)
        assert_matches(prediction.covariance_matrix, blocks_of(expected) + laplace.noise_.diag(), 1e-8)
        assert_matches(laplace.noise_, torch.zeros(outputs.size(1)) if noise is None else noise)
    assert_matches(laplace.covariance(x_new[:1], x_new), expected[:1], 1e-8)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("likelihood", ["regression", "classification"])
def test_the_routes_agree_with_the_full_hessian_of_laplace_torch(likelihood, route):
    (net, x, y, x_new), noise = peer.case(likelihood), peer.NOISE if likelihood == "regression" else None
    laplace = LinearizedLaplace(net, likelihood, prior_precision=peer.PRECISION, noise=noise, route=route).fit(x, y)
    assert_matches(blocks_of(laplace.covariance(x_new)), torch.tensor(json.loads(peer.FILE.read_text())[likelihood]))


@pytest.mark.parametrize("outputs", [1, 4])
def test_probabilities_are_the_probit_of_the_centred_logits(outputs):
    module, x = mlp(outputs), torch.randn(20, 4)
    laplace = LinearizedLaplace(module, "classification", prior_precision=0.3).fit(x[:15], torch.randint(2, (15,)))
    centre = torch.eye(outputs) - (1 / outputs if outputs > 1 else 0)
    variances = (centre @ blocks_of(dense_covariance(module, x[:15], x[15:], 0.3)) @ centre).diagonal(dim1=1, dim2=2)
    logits = module(x[15:]).detach() @ centre / (1 + torch.pi * variances / 8).sqrt()
    expected = logits.softmax(1) if outputs > 1 else torch.cat([-logits, logits], 1).sigmoid()
    assert_matches(laplace.predict_proba(x[15:]), expected, 1e-8)


def test_saturated_logits_and_rows_that_no_weight_moves():
    module, x = nn.Linear(2, 3, bias=False), torch.cat([1e4 * torch.randn(9, 2), torch.zeros(1, 2)])
    for route in ROUTES:
        laplace = LinearizedLaplace(module, "classification", prior_precision=2, route=route)
        actual = laplace.fit(x[:9], module(x[:9]).argmax(1)).predict(x).covariance_matrix
        assert_matches(actual, blocks_of(dense_covariance(module, x[:9], x, 2)), 1e-8)
        chosen = LinearizedLaplace(module, "classification", route=route).fit(x[:9], module(x[:9]).argmax(1))
        assert torch.equal(chosen.predict_proba(x[:9]).argmax(1), module(x[:9]).argmax(1))


def test_a_low_rank_keeps_the_prior_outside_its_directions_and_nears_the_exact_result():
    module, x, x_new = mlp(2, width=12), torch.randn(150, 4), torch.randn(30, 4)
    exact = blocks_of(dense_covariance(module, x, x_new, 5.0, 1.0)).diagonal(dim1=1, dim2=2)
    prior, errors = jacobian(module, x_new).square().sum(-1) / 5, []
    for rank in (5, 40, 160):
        laplace = LinearizedLaplace(module, "regression", prior_precision=5, noise=1, route="low_rank", rank=rank)
        variance = laplace.fit(x, torch.zeros(150, 2)).predict(x_new).variance - 1
        assert rank / 2 < laplace.rank_ <= rank
        assert (variance < prior).all()
        errors.append((variance / exact - 1).abs().mean())
    assert errors[0] > 3 * errors[1] > 30 * errors[2]


def test_the_low_rank_route_finds_the_rows_that_matter_in_a_sorted_table(monkeypatch):
    monkeypatch.setattr(differentiator, "_GRADIENTS_IN_A_BLOCK", 16)
    module, x = nn.Linear(40, 1, bias=False), torch.zeros(200, 40)
    x[:100, :30], x[100:104, 30:34], x[196:, 34:38] = 1e-4 * torch.randn(100, 30), torch.eye(4), torch.eye(4)
    laplace = LinearizedLaplace(module, "regression", prior_precision=1, noise=0.1, route="low_rank", rank=8)
    actual = laplace.fit(x, torch.zeros(200)).covariance(torch.eye(40))
    assert_matches(actual, dense_covariance(module, x, torch.eye(40), 1, 0.1), 1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_samples_are_joint_and_are_functions(route):
    module, x, count = mlp(2), torch.randn(14, 4), 20_000
    options = {"rank": 6} if route == "low_rank" else {}
    laplace = LinearizedLaplace(module, "regression", prior_precision=2, noise=0.05, route=route, **options)
    draws = laplace.fit(x[:10], torch.zeros(10, 2)).sample(x[10:], count, generator=torch.Generator().manual_seed(1))
    expected = laplace.covariance(x[10:]).reshape(8, 8)
    errors = (draws - module(x[10:]).detach()).flatten(1)
    scale = expected.diag().outer(expected.diag()).sqrt()
    assert ((errors.T @ errors / count - expected).abs() < 4 * scale * (2 / count) ** 0.5).all()
    assert_matches(laplace.sample(x[12:], count, generator=torch.Generator().manual_seed(1)), draws[:, 2:])


@pytest.mark.parametrize(
    ("rows", "width", "route"), [(10, 3, "function_space"), (25, 3, "weight_space"), (40, 8, "low_rank")]
)
def test_the_smaller_exact_route_is_taken_unless_both_are_large(rows, width, route, monkeypatch):
    monkeypatch.setattr(curvature, "_LARGEST_EXACT", 60)
    laplace = LinearizedLaplace(mlp(3, width), "classification").fit(torch.randn(rows, 4), torch.arange(rows) % 3)
    assert laplace.route_ == route
    assert route in repr(laplace)


def test_the_stored_jacobians_count_in_the_choice(monkeypatch):
    module, x = nn.Sequential(nn.Conv1d(2, 50, 3), nn.Flatten(), nn.Linear(400, 1)), torch.randn(40, 2, 10)
    assert LinearizedLaplace(module, "regression").fit(x, x[:, 0, 0]).route_ == "function_space"
    monkeypatch.setattr(curvature, "total_bytes", lambda device: 8 * 8 * 20 * 752)
    assert LinearizedLaplace(module, "regression").fit(x, x[:, 0, 0]).route_ == "weight_space"
    monkeypatch.setattr(curvature, "_LARGEST_EXACT", 100)
    laplace = LinearizedLaplace(module, "regression").fit(x, x[:, 0, 0])
    assert (laplace.route_, laplace.rank_) == ("low_rank", 20)


def test_what_cannot_fit_is_refused_before_any_work(monkeypatch):
    x = torch.randn(3000, 4)
    fitted = LinearizedLaplace(mlp(), "regression").fit(x[:9], x[:9, 0])
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2 * 10**8)
    monkeypatch.setattr(differentiator.Differentiator, "__call__", lambda *_: pytest.fail("It has begun."))
    for route in ROUTES[:2]:
        with pytest.raises(MemoryError, match=rf"{route}.*route=\"low_rank\""):
            LinearizedLaplace(mlp(1, 60), "regression", route=route).fit(x, x[:, 0])
    with pytest.raises(MemoryError, match="Lower the rank"):
        LinearizedLaplace(mlp(1, 60), "regression", route="low_rank", rank=3000).fit(x, x[:, 0])
    with pytest.raises(MemoryError, match="Lower count"):
        fitted.sample(x, 10**6)
    with pytest.raises(MemoryError, match="fewer at a time"):
        fitted.sample(x, 10**4)


@pytest.mark.parametrize("route", ROUTES[1:])
def test_the_large_routes_hold_nothing_of_rows_times_their_size(route, monkeypatch):
    monkeypatch.setattr(differentiator, "_GRADIENTS_IN_A_BLOCK", 300)
    x, results = torch.randn(3000, 4), []
    laplace = LinearizedLaplace(mlp(3), "classification", route=route, rank=50 if route == "low_rank" else None)
    for room in (10**9, 0):
        monkeypatch.setattr(examples, "NUMBERS_KEPT", room)
        with LargestTensor() as largest:
            results.append(laplace.fit(x, x[:, :3].argmax(1)).predict_proba(x[:20]))
        assert largest.size < 3000 * 50
    assert_matches(*results)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("route", ROUTES)
def test_cuda_agrees_with_the_cpu(route):
    module, x, y = mlp(3), torch.randn(20, 4), torch.arange(20) % 3
    on_cpu = LinearizedLaplace(module, "classification", route=route).fit(x, y).predict_proba(x + 1)
    on_gpu = LinearizedLaplace(module.cuda(), "classification", route=route).fit(x, y).predict_proba(x + 1)
    assert on_gpu.is_cuda
    assert_matches(on_gpu.cpu(), on_cpu, 1e-8)
