"""``EmpiricalNTKernel`` on modules as people write them, against the gradients that training them would see."""

import copy
import pickle
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from gp_deker import EmpiricalNTKernel, finite
from gp_deker.estimators import InfiniteWidthClassifier

from ..modules.support import Written
from ..support import assert_matches, dense
from .test_own_modules import mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*(torch.jit|weight_norm).* is deprecated")
OUTSIDE = nn.Linear(4, 4, dtype=torch.float64)


def edited(change, outputs=2):
    module = mlp(outputs)
    change(module)
    return module


def through_a_closure():
    module = Written(None, mlp(), nn.Dropout())
    module.function = lambda x, *_: module.layers[1](module.layers[0](x))
    return module


def through_its_class():
    layer = nn.Linear(4, 4)

    class Local(nn.Sequential):
        def forward(self, x):
            return super().forward(layer(x))

    return Local(*mlp()), layer


def holding(container, get):
    module, layer = Written(None, mlp()), nn.Linear(4, 4)
    module.function = partial(lambda held, x, net: net(get(held)(x)), container(layer))
    return module, layer


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 1))
        self.weights = [self.first, self.second]

    def forward(self, x):
        return (x @ self.weights[0]).tanh() @ self.weights[1]


def twice_and_tied():
    module = Written(lambda x, a, b: b(a(a(x).tanh()).tanh()), nn.Linear(4, 4), nn.Linear(4, 4))
    module.layers[1].weight = module.layers[0].weight
    return module


class HalfLinear(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, weight):
        return F.linear(x, weight)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight, gradient.mT @ x / 2


def checkpointed(reentrant):
    return Written(lambda x, net: checkpoint(net[1:], net[0](x), use_reentrant=reentrant), mlp(2))


def slope_in_the_input(x, net):
    return torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)[0]


#: Each gives a module, and perhaps a layer that it uses and has not registered.
MODULES = {
    "input divided in place": lambda: Written(lambda x, net: net(x.div_(2)), mlp()),
    "input rectified in place": lambda: nn.Sequential(nn.LeakyReLU(inplace=True), mlp()),
    "closure": through_a_closure,
    "closure of the class": through_its_class,
    "global": lambda: (Written(lambda x, net: net(OUTSIDE(x)), mlp()), OUTSIDE),
    "list of parameters": Listed,
    "list of layers": partial(holding, lambda layer: [layer], lambda held: held[0]),
    "namespace": partial(holding, lambda layer: SimpleNamespace(layer=layer), lambda held: held.layer),
    "twice and tied": twice_and_tied,
    "old weight norm": partial(edited, lambda net: nn.utils.weight_norm(net[2])),
    "spectral norm": partial(edited, lambda net: nn.utils.spectral_norm(net[2])),
    "pruned": partial(edited, lambda net: prune.l1_unstructured(net[2], "weight", 0.5)),
    "lock": partial(edited, lambda net: setattr(net, "lock", threading.Lock())),
    "generator": partial(edited, lambda net: setattr(net, "batches", (each for each in ()))),
    "data parallel": lambda: nn.DataParallel(mlp()),
    "scripted": lambda: torch.jit.script(mlp(2)),
    "traced part": lambda: nn.Sequential(nn.Linear(4, 4), torch.jit.trace(mlp(), torch.randn(2, 4))),
    "checkpoint": partial(checkpointed, False),
    "reentrant checkpoint": partial(checkpointed, True),
    "custom backward": lambda: Written(lambda x, a, net: net(HalfLinear.apply(x, a.weight)), nn.Linear(4, 4), mlp()),
    "branch without gradients": lambda: Written(lambda x, a, b: torch.no_grad()(a)(x) + b(x), mlp(), mlp()),
    "derivative in forward": lambda: Written(slope_in_the_input, mlp()),
    "zero readout": partial(edited, lambda net: nn.init.zeros_(net[-1].weight)),
}


def by_backward(module, x, *others):
    """The module itself is run, one row and one output at a time."""
    trained, rows = [each for part in (module.eval(), *others) for each in part.parameters()], []
    for row in x:
        for output in module(row[None].clone()).flatten():
            for each in trained:
                each.grad = torch.zeros_like(each)
            output.backward(retain_graph=True)
            rows.append(torch.cat([each.grad.flatten() for each in trained]))
    full = torch.stack(rows).unflatten(0, (len(x), -1))
    return torch.einsum("nop,mop->nm", full, full) / full.size(1)


@pytest.mark.parametrize("name", MODULES)
def test_any_module_will_do_and_is_left_alone(name):
    built, x = MODULES[name](), torch.randn(5, 4)
    module, *others = built if isinstance(built, tuple) else [built]
    state, rows, kernel = copy.deepcopy(module.state_dict()), x.clone(), EmpiricalNTKernel(module)
    for part in (module, *others):
        part.zero_grad()
    with torch.no_grad():
        results = [dense(copy.deepcopy(kernel), rows), finite.empirical_ntk(module, rows)]
    diagonal = kernel(rows, diag=True)
    assert torch.equal(rows, x)
    assert module.training
    assert all(each.grad is None for part in (module, *others) for each in part.parameters())
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)

    expected = by_backward(module, x, *others)
    assert_matches(diagonal, expected.diag())
    for each in [each for part in (module, *others) for each in part.parameters()]:
        each.data *= 1.1
    for result in (*results, dense(kernel, x)):
        assert_matches(result, expected)


@pytest.mark.parametrize("wrap", [torch.compile, lambda net: [net.compile(), net][1]], ids=["wrapped", "in place"])
def test_a_compiled_module_is_run_eagerly(wrap):
    module, x = mlp(), torch.randn(4, 4)
    expected = by_backward(module, x)
    assert_matches(dense(EmpiricalNTKernel(wrap(module)), x), expected)


@pytest.mark.parametrize("name", ["list of parameters", "old weight norm", "pruned", "data parallel"])
def test_the_kernel_of_such_a_module_can_be_pickled(name):
    kernel, x = EmpiricalNTKernel(MODULES[name]()), torch.randn(3, 4)
    assert_matches(dense(pickle.loads(pickle.dumps(kernel)), x), dense(kernel, x))


def test_a_hook_that_records_keeps_the_users_records():
    module, x, records = mlp(), torch.randn(3, 4), []
    module[1].register_forward_hook(lambda layer, inputs, output: records.append(output))
    module[2].register_forward_hook(lambda layer, inputs, output: setattr(layer, "latest", output))
    expected, count = by_backward(module, x), len(records)
    assert_matches(dense(EmpiricalNTKernel(module), x), expected)
    assert len(records) == count


class Settings:
    def __setstate__(self, state):
        self.__dict__ = state


def test_an_attribute_whose_copy_shares_its_state_is_left_alone():
    module = mlp()
    module.settings = Settings()
    module.settings.scale = scale = torch.ones(2)
    dense(EmpiricalNTKernel(module), torch.randn(3, 4))
    assert module.settings.scale is scale


def test_gradients_in_the_inputs_row_by_row_and_under_torch_func():
    x = torch.randn(3, 4, requires_grad=True)
    assert torch.autograd.gradcheck(partial(dense, EmpiricalNTKernel(checkpointed(False))), x)
    kernel = EmpiricalNTKernel(mlp())
    expected = torch.autograd.grad(dense(kernel, x).sum(), x)[0]
    assert_matches(torch.func.grad(lambda z: kernel.forward(z, z).sum())(x.detach()), expected)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrence_in_float32_at_prediction(kind, mode):
    module = Written(lambda x, a: a(x)[0][:, -1], kind(4, 2, num_layers=2, dropout=0.5, batch_first=True))
    x = torch.randn(4, 3, 4)
    with mode():
        actual = dense(EmpiricalNTKernel(module, (3, 4)), x.flatten(1))
    assert_matches(actual, by_backward(module, x), 1e-5)


def test_frozen_float32_weights_in_inference_mode_with_float64_rows():
    module, x = checkpointed(False).float(), torch.randn(4, 4)
    module.layers[0][-1].requires_grad_(False)
    with torch.inference_mode():
        actual = dense(EmpiricalNTKernel(module), x)
    assert_matches(actual, finite.empirical_ntk(module.double(), x))


def test_a_module_that_casts_to_its_own_precision_takes_float64_rows():
    module, x = Written(lambda x, net: net(x.float()), mlp().float()), torch.randn(4, 4)
    actual = dense(EmpiricalNTKernel(module), x)
    assert actual.dtype == torch.float64
    assert_matches(actual, by_backward(module, x), 1e-5)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_tokens_as_integers_or_as_whole_floats(kind, sparse):
    module = Written(lambda x, a, net: net(a(x).view(len(x), -1, 4).sum(1)), kind(9, 4, sparse=sparse), mlp())
    tokens, kernel = torch.randint(9, (40, 3)), EmpiricalNTKernel(module)
    for x in (tokens[:5], tokens[:5].double()):
        assert_matches(dense(kernel, x), by_backward(module, tokens[:5]))
    labels = np.asarray((tokens < 2).any(1))
    assert InfiniteWidthClassifier(kernel).fit(tokens.numpy(), labels).score(tokens.numpy(), labels) > 0.8
    with pytest.raises(ValueError, match="whole numbers"):
        dense(kernel, tokens + 0.5)


def after(function, *layers):
    return nn.Sequential(nn.Linear(4, 4), Written(function, *layers), mlp())


def helper(x):
    return OUTSIDE(x)


def random_before_zeros():
    module = after(lambda h: F.dropout(h, 0.5))
    nn.init.zeros_(module[-1][-1].weight)
    return module


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(after, lambda h: F.dropout(h, 0.5)), r"random.*training=self\.training"),
        (partial(after, lambda h: F.dropout(h, 0.02)), "random"),
        (partial(after, lambda h: h + np.random.default_rng().normal()), "random"),
        (random_before_zeros, "random"),
        (partial(after, lambda h, a: a(h), nn.BatchNorm1d(4, track_running_stats=False)), "other rows"),
        (partial(after, lambda h: h - h.mean(0)), "other rows"),
        (partial(after, lambda h, a: a(h)[0], nn.GRU(4, 4)), "other rows.*batch_first"),
        (partial(after, lambda h: 2 * helper(h)), "parameter that it does not hold"),
        (partial(nn.LazyLinear, 1), "Call it once"),
        (partial(nn.Embedding, 2, 4), "below the embedding's size"),
    ],
)
def test_what_is_no_function_of_a_row_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        dense(EmpiricalNTKernel(build().double()), torch.arange(16.0).view(4, 4) % 5)


@pytest.mark.parametrize("norm", [lambda: nn.LayerNorm(5), lambda: nn.InstanceNorm1d(4, affine=True)])
def test_input_gradients_through_the_gain_of_a_norm(norm):
    kernel = EmpiricalNTKernel(
        nn.Sequential(nn.Linear(3, 5), norm(), nn.Tanh(), nn.Flatten(), nn.Linear(20, 1)), (4, 3)
    )
    assert torch.autograd.gradcheck(lambda x: dense(kernel, x), torch.randn(2, 12, requires_grad=True), fast_mode=True)
