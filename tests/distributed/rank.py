"""One of two processes that ``test_distributed.py`` starts. It reports one line for each scenario."""

import math
import os
import sys
import time
from unittest import mock

import gpytorch
import torch

from gp_deker import GradientFlow, NNGPKernel, fit
from gp_deker._engine import tiles
from gp_deker.distributed import shared_tiles
from gp_deker.estimators import InfiniteWidthClassifier
from gp_deker.kernels import _explicit_features

from ..modules.support import SHAPE, pooling_net, rows
from ..support import GP, assert_matches, gradients

RANK = int(os.environ["RANK"])
# Enough tiles for both ranks to have some.
small_tiles = mock.patch.object(tiles, "_MAX_ENTRIES", 1500)


def build(n=120, matrix_free=True):
    torch.manual_seed(0)
    x = torch.randn(n, 3)
    kernel = gpytorch.kernels.ScaleKernel(NNGPKernel(1, matrix_free=matrix_free))
    return GP(x, x[:, 0].sin() + 0.1 * torch.randn(n), kernel, noise=0.02)


def product(model):
    (x,) = model.train_inputs
    return model.covar_module(x) @ model.train_targets


def same_on_both_ranks(tensor):
    everyone = [torch.empty_like(tensor) for _ in range(2)]
    torch.distributed.all_gather(everyone, tensor.detach())
    return torch.equal(*everyone)


@small_tiles
def results_match_dense():
    def results(model):
        values, test = product(model), torch.linspace(-1, 1, 12).view(4, 3)
        exact = [values, *gradients(values, list(model.covar_module.parameters()))]
        latents = [model.eval()(test), GradientFlow(model)(test, torch.tensor([10.0, math.inf]))]
        return exact, [latent.mean for latent in latents] + [latent.variance for latent in latents]

    expected = results(build(matrix_free=False))
    with shared_tiles(), gpytorch.settings.max_cholesky_size(0):
        actual = results(build())
    for tolerance, ours, theirs in zip((1e-11, 1e-4), actual, expected, strict=True):
        for one, two in zip(ours, theirs, strict=True):
            assert_matches(one, two.detach(), tolerance)


def a_convolutional_kernel_matches_dense():
    torch.manual_seed(0)
    kernel, x = NNGPKernel.from_module(pooling_net(), SHAPE, evaluation=["eager", "compiled"][RANK]), rows(70)

    def results():
        values = kernel(x) @ x[:, 0]
        return [values, *gradients(values, list(kernel.parameters()))]

    expected, kernel.matrix_free = results(), True
    with shared_tiles():
        for one, two in zip(results(), expected, strict=True):
            assert_matches(one, two.detach(), 1e-11)


def ranks_share_a_classifiers_images():
    images, labels = torch.randn(40, 4, 4, generator=torch.Generator().manual_seed(0)).numpy(), [0, 1] * 20
    seen, call = [], _explicit_features.LayeredFeatures.__call__

    def probabilities():
        classifier = InfiniteWidthClassifier(route="features", rank=16).fit(images, labels)
        with mock.patch.object(
            _explicit_features.LayeredFeatures, "__call__", lambda self, x: seen.append(len(x)) or call(self, x)
        ):
            return torch.tensor(classifier.predict_proba(images)), sum(seen)

    with mock.patch.object(_explicit_features.LayeredFeatures, "batch_size", 4):
        expected, alone = probabilities()
        with shared_tiles():
            actual, both = probabilities()
    assert_matches(actual, expected, 1e-4)
    assert both - alone < 0.6 * alone


@small_tiles
def each_rank_computes_half():
    counted, values = [], tiles.Tiling.values
    model = build(801, matrix_free=None)

    def counting(self, tile, terms):
        result = values(self, tile, terms)
        counted.append(result.numel() if tile.rows.stop > 1 else 0)
        return result

    tiles.Tiling.values = counting
    with shared_tiles():
        product(model)
    tiles.Tiling.values = values
    assert 0.2 < sum(counted) / 801**2 < 0.3


@small_tiles
def ranks_agree_on_probes_and_fits():
    model, settings = build(60), gpytorch.settings
    torch.manual_seed(RANK)
    with shared_tiles(), settings.max_cholesky_size(0):
        stock = gpytorch.ExactMarginalLogLikelihood(model.likelihood, model)
        assert same_on_both_ranks(stock(model(*model.train_inputs), model.train_targets))
        assert fit(model, progress=False).converged
    assert same_on_both_ranks(torch.nn.utils.parameters_to_vector(model.parameters()))


def mismatched_inputs():
    model = build()
    model.train_inputs[0][7, 1] += 1e-5 * RANK
    with shared_tiles():
        product(model)


def mismatched_targets():
    model = build()
    model.train_targets[:2] = model.train_targets[:2].roll(RANK)
    with shared_tiles():
        product(model)


def mismatched_sizes():
    with shared_tiles():
        product(build(120 + RANK))


def one_rank_skips_a_call():
    with shared_tiles() as rank:
        if rank == 0:
            product(build())


def one_rank_raises():
    with shared_tiles() as rank:
        if rank == 1:
            raise RuntimeError("its own error")
        product(build())


def one_rank_stalls():
    torch.distributed.barrier()
    with shared_tiles(timeout=2) as rank:
        time.sleep(4 * rank)
        product(build())


def one_rank_dies():
    with shared_tiles() as rank:
        if rank == 1:
            os._exit(0)
        product(build())


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for name in sys.argv[2:]:
        try:
            globals()[name]()
            outcome = "passed"
        except (AssertionError, RuntimeError) as error:
            outcome = repr(error)
        with open(f"{sys.argv[1]}/{RANK}", "a") as file:
            print(name, outcome, file=file)
