"""The forms that data and modules come in, bad input, and saving."""

import copy
import io
import lzma
import math
import pickle
from collections import OrderedDict, UserDict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from linear_operator.utils.errors import NanError
from sklearn.exceptions import NotFittedError
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from gp_deker import LinearizedLaplace
from gp_deker._support import reporting

from ..finite.test_any_module import MODULES as ODD_MODULES
from ..finite.test_own_modules import cnn, mlp
from ..modules.support import Written
from ..saved.test_releases import private_names
from ..support import assert_matches
from . import peer
from .support import blocks_of, dense_covariance


def loader(*tensors, size=7, **options):
    return DataLoader(TensorDataset(*tensors), size, **options)


def test_loaders_arrays_and_tables_give_what_tensors_do():
    module, x, y = mlp(3), torch.randn(40, 4), torch.arange(40) % 3

    def probabilities(*training, held_out=(x[30:], y[30:]), new=x[:5]):
        return LinearizedLaplace(module, "classification").fit(*training, held_out=held_out).predict_proba(new)

    own, labels = x[:30], y[:30]
    for actual in [
        probabilities(loader(own, labels, shuffle=True), held_out=loader(x[30:], y[30:]), new=loader(x[:5], size=2)),
        probabilities(iter(loader(own, labels, size=1)), held_out=list(loader(x[30:], y[30:], size=5))),
        probabilities(own.numpy(), labels.int().numpy()[:, None], held_out=[x[30:].numpy(), y[30:].tolist()]),
        probabilities(pd.DataFrame(own.numpy()), pd.Series(labels.double()), new=x[:5].tolist()),
        probabilities(own.clone().requires_grad_(), labels.tolist(), new=loader(x[:5], y[:5])),
    ]:
        assert_matches(actual, probabilities(own, labels), 1e-8)


class Text(nn.Module):
    """As Hugging Face's models do, it takes keywords, skips a mask of ones, and returns a record."""

    def __init__(self):
        super().__init__()
        self.embedding, self.mix, self.head = nn.Embedding(9, 60), nn.Linear(60, 2), nn.Linear(2, 3)

    def forward(self, input_ids, attention_mask):
        hidden = self.mix(self.embedding(input_ids)).tanh()
        if not attention_mask.all():
            hidden = hidden * attention_mask[..., None]
        return OrderedDict(logits=self.head(hidden.sum(1)))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_dicts_of_tokens_with_batches_of_several_lengths(is_frozen):
    module, lengths, y = Text(), torch.tensor([2, 2, 2, 3, 5, 4, 8, 1, 7]), torch.arange(9) % 3
    module.embedding.requires_grad_(not is_frozen)
    tokens = torch.randint(1, 9, (9, 8)) * (torch.arange(8) < lengths[:, None])
    plain = Written(lambda x, net: net(x, (x > 0).long())["logits"], module)
    expected = blocks_of(dense_covariance(plain, tokens, tokens, 1.5))

    def batch(rows):
        own = tokens[rows, : lengths[rows].max()]
        return UserDict(input_ids=own, attention_mask=(own > 0).long(), labels=y[rows])

    batches, whole = [*map(batch, torch.arange(9).split(3))], dict(batch(slice(None)))
    inputs = {name: each for name, each in whole.items() if name != "labels"}
    for route in ("function_space", "weight_space", "low_rank"):
        laplace = LinearizedLaplace(module, "classification", prior_precision=1.5, route=route)
        assert_matches(laplace.fit(batches).predict(whole).covariance_matrix, expected, 1e-8)
        assert_matches(laplace.fit(inputs, y).predict(batches).covariance_matrix, expected, 1e-8)
    one_argument = Written(lambda x, net: net(**x), module)
    laplace = LinearizedLaplace(one_argument, "classification", prior_precision=1.5).fit(whole, held_out=(inputs, y))
    assert_matches(laplace.predict(inputs).covariance_matrix, expected, 1e-8)


SEEN = []


def noting(x):
    SEEN.append((len(x), x.requires_grad))
    return x


@pytest.mark.parametrize("route", ["function_space", "weight_space", "low_rank"])
def test_a_frozen_body_runs_once_for_each_row_with_no_graph(route):
    body, x = nn.Sequential(*mlp(5), Written(noting)).requires_grad_(False), torch.randn(300, 4)
    laplace = LinearizedLaplace(nn.Sequential(body, nn.Linear(5, 2)), "classification", route=route)
    SEEN.clear()
    laplace.fit(loader(x, torch.arange(300) % 2))
    assert 300 <= sum(rows for rows, _ in SEEN) < 320
    assert not any(has_graph for _, has_graph in SEEN)
    SEEN.clear()
    laplace.predict_proba(x[:10])
    assert SEEN == [(10, False)]


def test_the_module_is_read_at_the_fit_and_is_left_alone():
    module, x, y = cnn(), torch.randn(9, 2, 6, 6), torch.arange(9) % 3
    laplace = LinearizedLaplace(module, "classification")
    module[0].weight.data *= 2
    state, random, expected = copy.deepcopy(module.state_dict()), torch.get_rng_state(), copy.deepcopy(module).eval()(x)
    laplace.fit(x, y)
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)
    assert module.training
    assert all(each.grad is None and each.requires_grad for each in module.parameters())
    assert torch.equal(torch.get_rng_state(), random)
    module[0].weight.data *= 2
    assert_matches(laplace.predict(x).mean, expected.detach())


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lower_precision_under_torchs_modes_with_a_tiny_noise(dtype, mode):
    module, x = mlp(width=20).to(dtype), torch.randn(60, 4).to(dtype).double()
    with mode():
        laplace = LinearizedLaplace(module, "regression", prior_precision=1, noise=1e-6).fit(x, x[:, 0])
        variance = laplace.predict(x).variance
    torch.set_default_dtype(torch.float64)
    expected = blocks_of(dense_covariance(module.double(), x, x, 1, 1e-6))[:, 0] + 1e-6
    assert variance.dtype == torch.float32
    assert_matches(variance.double(), expected, 1e-4)


@pytest.mark.parametrize("name", ["list of parameters", "pruned", "data parallel"])
def test_a_saved_fit_predicts_and_fits_again(name):
    module, x = ODD_MODULES[name](), torch.randn(12, 4)
    y, file = module(x).detach() + 0.1, io.BytesIO()
    laplace = LinearizedLaplace(module, "regression").fit(x, y)
    torch.save(laplace, file)
    assert private_names(pickle.dumps(laplace)) == {"gp_deker._saved.load"}
    for loaded in (torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(laplace)):
        assert_matches(loaded.predict(2 * x).variance, laplace.predict(2 * x).variance)
        again = LinearizedLaplace(module, "regression").fit(x[:5], y[:5])
        assert_matches(loaded.fit(x[:5], y[:5]).predict(x).variance, again.predict(x).variance)


def test_a_saved_fit_in_weight_space_holds_no_rows():
    module, x = mlp(), torch.randn(2000, 4)
    few, many = (pickle.dumps(LinearizedLaplace(module, "regression").fit(x[:n], x[:n, 0])) for n in (200, 2000))
    assert len(many) < len(few) + 100


def test_fits_that_were_saved_in_format_4():
    """The file holds a fit of each of the peer's cases on each route, with its prior and noise."""
    saved = pickle.loads(lzma.decompress((Path(__file__).parents[1] / "saved/laplace_format_4.pickle.xz").read_bytes()))
    assert len(saved) == 6
    for (likelihood, route), laplace in saved.items():
        net, x, _, x_new = peer.case(likelihood)
        expected = dense_covariance(net, x, x_new, peer.PRECISION, peer.NOISE if likelihood == "regression" else None)
        assert laplace.route_ == route
        assert_matches(laplace.covariance(x_new), expected, 1e-8)


def test_a_slow_fit_shows_its_route(monkeypatch, capsys):
    monkeypatch.setattr(reporting, "_SECONDS_BEFORE_A_BAR", 0)
    x = torch.randn(9, 4)
    LinearizedLaplace(mlp(), "regression", progress=False).fit(x, x[:, 0]).predict(x)
    assert not capsys.readouterr().err
    LinearizedLaplace(mlp(), "regression").fit(x, x[:, 0]).predict(list(loader(x, x)))
    assert "function space" in capsys.readouterr().err


def test_bad_data_keep_the_earlier_fit():
    x, y = torch.randn(12, 4), torch.arange(12) % 3
    classifier = LinearizedLaplace(mlp(3), "classification").fit(x, y)
    regressor = LinearizedLaplace(mlp(2), "regression").fit(x, x[:, :2])
    before, gap = [each.predict(x).variance for each in (classifier, regressor)], x.index_fill(0, y[:1], math.nan)
    for error, message, call in [
        (ValueError, "from 0 to 2; got 3", lambda: classifier.fit(x, y + 1)),
        (ValueError, "from 0 to 2; got -100", lambda: classifier.fit(loader(x, y.where(y > 0, -100)))),
        (ValueError, "whole numbers.*0.5", lambda: classifier.fit(x, y / 2)),
        (ValueError, "from 0 to 2", lambda: classifier.fit(x, y, held_out=(x, y + 1))),
        (ValueError, "argmax", lambda: classifier.fit(x, F.one_hot(y))),
        (TypeError, "Encode any text", lambda: classifier.fit(x, np.array(["a", "b"] * 6))),
        (ValueError, r"y has shape \(12,\).*\(12, 2\)", lambda: regressor.fit(x, x[:, 0])),
        (ValueError, "12 rows of inputs and 2 of targets", lambda: regressor.fit(x, x[:, :2].T)),
        (ValueError, "x must be finite", lambda: classifier.fit(gap, y)),
        (ValueError, "y must be finite", lambda: regressor.fit(loader(x, gap[:, :2]))),
        (ValueError, "x must be finite", lambda: classifier.predict_proba(gap)),
        (ValueError, "no training rows", lambda: classifier.fit(loader(x, y, size=20, drop_last=True))),
        (ValueError, "no training rows", lambda: classifier.fit(x[:0], y[:0])),
        (ValueError, "no held-out rows", lambda: classifier.fit(x, y, held_out=[])),
        (ValueError, "no rows to predict", lambda: classifier.predict(x[:0])),
        (ValueError, "no targets", lambda: classifier.fit(x)),
        (ValueError, "no targets", lambda: classifier.fit(x, y, held_out=x)),
        (ValueError, "Leave y out", lambda: classifier.fit(loader(x, y), y)),
        (ValueError, "3 parts", lambda: classifier.fit(loader(x, x, y))),
        (TypeError, "DataLoader", lambda: classifier.fit(TensorDataset(x, y))),
        (ValueError, "one row for each", lambda: classifier.fit({"a": x, "b": x[:3]}, y)),
        (ValueError, r"fails on rows of shape \(3,\)", lambda: classifier.fit(x[:, :3], y)),
        (ValueError, r"fails on rows of shape \(\)", lambda: classifier.predict(x[0])),
        (ValueError, "Use predict", lambda: regressor.predict_proba(x)),
        (ValueError, "count must be", lambda: regressor.sample(x, 0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    torch.testing.assert_close([each.predict(x).variance for each in (classifier, regressor)], before, rtol=0, atol=0)


def test_bad_modules_and_arguments():
    x, y, broken = torch.randn(12, 4), torch.arange(12) % 2, mlp(2)
    nn.init.constant_(broken[2].weight, math.nan)

    def classify(*layers):
        return LinearizedLaplace(nn.Sequential(*layers), "classification").fit(x, y)

    for error, message, call in [
        (TypeError, "torch.nn.Module", lambda: LinearizedLaplace(torch.tanh, "regression")),
        (ValueError, "requires_grad_", lambda: LinearizedLaplace(mlp().requires_grad_(False), "regression")),
        (ValueError, "classification", lambda: LinearizedLaplace(mlp(), "clasification")),
        (ValueError, "prior_precision must be", lambda: LinearizedLaplace(mlp(), "regression", prior_precision=0)),
        (ValueError, "noise must be", lambda: LinearizedLaplace(mlp(), "regression", noise=[1, math.nan])),
        (ValueError, "Leave noise out", lambda: LinearizedLaplace(mlp(), "classification", noise=1)),
        (ValueError, "Leave rank out", lambda: LinearizedLaplace(mlp(), "regression", route="weight_space", rank=3)),
        (ValueError, "2 variances", lambda: LinearizedLaplace(mlp(), "regression", noise=[1, 2]).fit(x, y)),
        (NotFittedError, "Call fit", lambda: LinearizedLaplace(mlp(), "regression").predict(x)),
        (ValueError, "softmax", lambda: classify(mlp(2), nn.Softmax(1))),
        (ValueError, "softmax", lambda: classify(mlp(2), Written(lambda h: h.exp() / h.exp().sum(1, keepdim=True)))),
        (ValueError, "sigmoid", lambda: classify(mlp(), nn.Sigmoid(), nn.Flatten(0))),
        (ValueError, "rows x classes", lambda: classify(mlp(4), nn.Unflatten(1, (2, 2)))),
        (ValueError, "random", lambda: classify(mlp(2), Written(lambda h: F.dropout(h, 0.5)))),
        (ValueError, "other rows", lambda: classify(mlp(2), nn.BatchNorm1d(2, track_running_stats=False))),
        (NanError, "Check its weights", lambda: classify(broken)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_log_probabilities_are_logits_too():
    module, x = mlp(3), torch.randn(12, 4)
    fits = [
        LinearizedLaplace(each, "classification", prior_precision=1).fit(x, torch.arange(12) % 3)
        for each in (module, nn.Sequential(module, nn.LogSoftmax(1)))
    ]
    assert_matches(*(each.predict_proba(2 * x) for each in fits), 1e-8)
