"""Spellings of one network give one kernel, and what has no limit is refused by name."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from gp_deker import NNGPKernel, NTKernel
from gp_deker.activations import Elementwise, Erf, LeakyReLU, Sin

from ..support import assert_matches, dense
from .support import SHAPE, Residual, Written, pooling_net, rows

VARIANCES = {"weight_variance": 1.3, "bias_variance": 0.2}
LOWER = torch.ones(4, 4, dtype=torch.float64).tril()


def conv(channels=3, **options):
    return nn.Conv2d(channels, 3, 3, **{"padding": 1, **options})


def flat(x, c, out):
    return out(c(x).relu().flatten(1))


def pooled(x, c, out):
    return out(F.adaptive_avg_pool2d(c(x).relu(), 1).flatten(1))


def chain(*layers):
    return nn.Sequential(*layers)


def around(middle, features=48):
    """The hidden layer of a convolutional network."""
    return Written(lambda x, c, out: out(middle(c(x)).flatten(1)), conv(2), nn.Linear(features, 1))


def on_flat(function):
    return Written(function, conv(2), nn.Linear(48, 1)), Written(flat, conv(2), nn.Linear(48, 1))


def on_pooled(function):
    return Written(function, conv(2), nn.Linear(3, 1)), Written(pooled, conv(2), nn.Linear(3, 1))


def with_tail(*layers, features=48):
    return chain(*layers, nn.ReLU(), nn.Flatten(), nn.Linear(features, 1))


def holding(size, shape, function):
    def forward(x, c, out, own):
        return out(function(c(x), own[0]).relu().flatten(1))

    return Written(forward, conv(2), nn.Linear(48, 1), nn.ParameterList([size * torch.randn(shape)]))


def added_in_place(x, first, second, out):
    h = first(x)
    return out(second(h.relu()).add_(h).relu_().flatten(1))


def changed_through_a_view(x, c, out):
    h = c(x)
    h.view(h.size(0), -1).relu_()
    return out(h.flatten(1))


SAME = {
    "view": on_flat(lambda x, c, out: out(F.relu(c(x)).view(x.size(0), -1))),
    "reshape": on_flat(lambda x, c, out: out(torch.relu(c(x)).reshape(-1, 48))),
    "shape": on_flat(lambda x, c, out: out(torch.flatten(c(x).view(x.shape[0], 3, 16), 1).clamp(min=0))),
    "permute": on_flat(lambda x, c, out: out(c(x).permute(0, 2, 3, 1).contiguous().relu().flatten(1))),
    "where": on_flat(lambda x, c, out: out(torch.where((h := c(x)) > 0, h, 0.0).flatten(1))),
    "maximum": on_flat(lambda x, c, out: out(torch.max(h := c(x), torch.zeros_like(h)).flatten(1))),
    "functional": on_flat(
        lambda x, c, out: F.linear(F.conv2d(x, c.weight, c.bias, padding="same").relu().flatten(1), *out.parameters())
    ),
    "dropout": on_flat(lambda x, c, out: out(F.dropout(nn.Identity()(c(x)), 0.5).relu().flatten(1)).squeeze(-1)),
    "scales": on_flat(lambda x, c, out: out((c(x) / 4).relu().flatten(1) * math.sqrt(16))),
    "casts": on_flat(
        lambda x, c, out: out((c(x.float()) * torch.tensor(0.5).to(x.dtype).type_as(x)).relu().flatten(1) * 2)
    ),
    "in place": on_flat(changed_through_a_view),
    "mean": on_pooled(lambda x, c, out: out(c(x).relu().mean((2, 3)))),
    "two means": on_pooled(lambda x, c, out: out(c(x).relu().mean(-1, keepdim=True).mean(dim=2)[..., 0])),
    "flat mean": on_pooled(lambda x, c, out: out(torch.mean(c(x).relu().flatten(2), -1))),
    "sum": on_pooled(lambda x, c, out: out(c(x).relu().sum([-1, -2]) / 16)),
    "pool by size": on_pooled(lambda x, c, out: out(F.avg_pool2d(c(x).relu(), x.size()[2:]).view(-1, 3))),
    "pool last": on_pooled(lambda x, c, out: out(c(x).relu().movedim(1, -1)).mean((1, 2))),
    "silu": (around(lambda h: h * torch.sigmoid(h)), around(nn.SiLU())),
    "zero padding": (with_tail(nn.ZeroPad2d(1), conv(2, padding=0)), with_tail(conv(2))),
    "hidden padding": (
        with_tail(conv(2), nn.CircularPad2d(1), conv(padding=0)),
        with_tail(conv(2), conv(padding_mode="circular")),
    ),
    "slices": (around(lambda h: h[..., ::2, ::2].relu(), 12), with_tail(conv(2, stride=2), features=12)),
    "transposed": (
        with_tail(conv(2), Written(lambda h: h.mT), nn.Conv2d(3, 3, (1, 2), stride=(1, 2)), features=24),
        with_tail(conv(2), nn.Conv2d(3, 3, (2, 1), stride=(2, 1)), features=24),
    ),
    "sum in place": (
        Written(added_in_place, conv(2), conv(), nn.Linear(48, 1)),
        with_tail(conv(2), Residual(nn.ReLU(), conv())),
    ),
    "a branch that changes its input": (
        chain(conv(2), Residual(nn.ReLU(inplace=True), conv()), nn.Flatten(), nn.Linear(48, 1)),
        chain(conv(2), nn.ReLU(), Residual(conv()), nn.Flatten(), nn.Linear(48, 1)),
    ),
    "a shortcut that skips positions": (
        with_tail(conv(2), Written(lambda h, c: c(h) - h[..., ::2, ::2], conv(stride=2)), features=12),
        with_tail(conv(2), Written(lambda h, c: F.avg_pool2d(h, 1, 2) + c(h), conv(stride=2)), features=12),
    ),
    "a concatenation with itself": (around(lambda h: torch.cat([h, h], 1).relu()[:, 1:4]), around(torch.relu)),
    "circular padding by hand": (
        with_tail(conv(2), Written(lambda h: torch.cat([h[..., -1:], h, h[..., :1]], -1)), conv(padding=(1, 0))),
        with_tail(conv(2), nn.CircularPad2d((1, 1, 0, 0)), conv(padding=(1, 0))),
    ),
    "a gate": (
        with_tail(nn.Conv2d(2, 6, 3, padding=1), nn.GLU(1), conv()),
        with_tail(Written(lambda x, a, b: a(x) * b(x).sigmoid(), conv(2), conv(2)), conv()),
    ),
    "a matrix": (
        around(lambda h: (torch.full((2, 4), 0.25) @ h).relu(), 24),
        around(lambda h: F.interpolate(h.mean(2, keepdim=True), (2, 4)).relu(), 24),
    ),
    **{
        name: (around(lambda h, f=spelling: f(h).relu()), around(lambda h: (h @ LOWER.T).relu()))
        for name, spelling in {
            "a cumulative sum": lambda h: h.cumsum(-1),
            "a fixed linear layer": lambda h: F.linear(h, LOWER.float()),
            "einsum": lambda h: torch.einsum("...j,ij->...i", h, LOWER),
            "a sparse matrix": lambda h: torch.sparse.mm(LOWER.to_sparse(), h.reshape(-1, 4).T).T.reshape(h.shape),
            "a map and its source": lambda h: 3 * h + h @ (LOWER.T - 3 * torch.eye(4)),
            "gains for positions": lambda h: h @ (LOWER.T * LOWER.sum(1)) / LOWER.sum(1),
        }.items()
    },
    "a layer norm over positions": (
        with_tail(nn.LayerNorm(SHAPE), conv(2), nn.LayerNorm([3, 4, 4])),
        with_tail(nn.GroupNorm(1, 2), conv(2), nn.GroupNorm(1, 3)),
    ),
    "a gain from zeros": (holding(0.0, (3, 1, 1), lambda h, p: h * (2 + p)), around(lambda h: 2 * h.relu())),
    "a table of zeros": (holding(0.0, (3, 4, 5), lambda h, p: h + p[..., 1:]), holding(1.0, (3, 4, 4), torch.add)),
    "a line before a norm": (
        around(lambda h: F.group_norm(h + 1, 1).relu()),
        around(lambda h: F.group_norm(h, 1).relu()),
    ),
    "a gain for each channel": (
        around(lambda h: (h * torch.full((3, 1, 1), 2.0)).tanh()),
        around(lambda h: (2 * h).tanh()),
    ),
    "a line after a pool": (
        around(lambda h: 2 * F.avg_pool2d(h.relu(), 2) + 1, 12),
        around(lambda h: F.avg_pool2d(h.relu() * 2 + torch.ones(3, 1, 1), 2), 12),
    ),
    "unused layers": (
        Written(lambda x, c, out, spare: [spare(x), flat(x, c, out)][1], conv(2), nn.Linear(48, 1), conv(2)),
        with_tail(conv(2)),
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_spellings_of_one_network_give_one_kernel(name):
    x = rows(3) / 2
    one, two = (NTKernel.from_module(copy.deepcopy(each).double(), SHAPE, **VARIANCES) for each in SAME[name])
    assert_matches(dense(one, x), dense(two, x))
    assert torch.equal(dense(pickle.loads(pickle.dumps(one)), x), dense(one, x))


def test_two_branches_from_the_inputs_add_their_kernels():
    branches, x = [chain(nn.Flatten(), nn.Linear(32, 1)), pooling_net()], rows(3)
    both = NTKernel.from_module(Written(lambda x, a, b: a(x) + b(x), *branches), SHAPE)
    assert_matches(dense(both, x), sum(dense(NTKernel.from_module(each, SHAPE), x) for each in branches))


def test_a_linear_layer_on_some_features_and_on_each_position():
    x, options = rows(3), {"parameterization": "ntk", **VARIANCES}
    some = Written(lambda x, a, b: b(a(x[:, 0, 1]).relu()), nn.Linear(4, 3), nn.Linear(3, 1))
    assert_matches(dense(NTKernel.from_module(some, SHAPE, **options), x), dense(NTKernel(1, **VARIANCES), x[:, 4:8]))
    each = NTKernel.from_module(with_tail(nn.Linear(4, 3), features=24), SHAPE, **options)
    assert_matches(dense(each, x), dense(NTKernel(1, **VARIANCES), x.view(3, 8, 4).transpose(0, 1)).mean(0))


@pytest.mark.parametrize("activation", [Elementwise(F.silu, terms=96), LeakyReLU(0.3), Erf(), Sin()], ids=repr)
def test_an_activation_of_ours_keeps_its_settings(activation):
    assert NTKernel.from_module(chain(conv(2), Written(activation), *pooling_net()[5:]), SHAPE).activation is activation


def test_the_module_is_neither_changed_nor_kept():
    module = chain(conv(2), nn.Dropout2d(), *with_tail())
    before, state = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    kernel = NNGPKernel.from_module(module, SHAPE)
    assert all(each.training for each in module.modules())
    assert all(torch.equal(before[name], value) for name, value in module.state_dict().items())
    assert torch.equal(state, torch.get_rng_state())
    assert b"torch.nn.modules.conv" not in pickle.dumps(kernel)


def test_a_printed_kernel_shows_its_layers():
    kernel = NTKernel.from_module(chain(conv(2, bias=False), Residual(nn.GELU(), conv()), *pooling_net()[4:]), SHAPE)
    assert [line.strip() for line in str(kernel).splitlines()[3:11]] == [
        "0: Input(2) at 4x4",
        "1: Conv(3x3, bias=False, fan_in=18) at 4x4  # 0",
        "2: GELU() at 4x4  # 1.0",
        "3: Conv(3x3, fan_in=27) at 4x4  # 1.1",
        "4: Sum of 1 and 3 at 4x4  # 1",
        "5: ReLU() at 4x4  # 2",
        "6: Pool(4x4)  # 3",
        "7: Linear(fan_in=3)  # 5",
    ]


def second(layer, **options):
    return with_tail(conv(2), layer, **options)


def trained(norm):
    norm(torch.randn(2, 3, 4, 4))
    return norm


def tied():
    module = with_tail(conv(2), conv(), conv())
    module[2].weight = module[1].weight
    return module


REFUSED = {
    "max pooling": (second(nn.MaxPool2d(2)), r"'1' \(MaxPool2d\).*average pooling"),
    "max function": (second(Written(lambda h: F.max_pool2d(h, 2))), r"'1' \(Written\).*max_pool2d.*average pooling"),
    "attention": (
        second(Written(lambda h, a: a(h, h, h)[0], nn.MultiheadAttention(4, 1))),
        r"'1.layers.0' \(MultiheadAttention\).*convolution",
    ),
    "a trained batch norm": (
        second(chain(nn.Identity(), trained(nn.BatchNorm2d(3)))),
        r"'1.1' \(BatchNorm2d\).*trained",
    ),
    "statistics of the batch": (second(nn.BatchNorm2d(3, track_running_stats=False)), r"'1'.*mixes the rows"),
    "instance norm": (second(nn.InstanceNorm2d(3)), r"'1' \(InstanceNorm2d\).*GroupNorm"),
    "groups of one channel": (second(nn.GroupNorm(3, 3)), r"'1' \(GroupNorm\).*each channel by itself"),
    "a norm over positions alone": (second(nn.LayerNorm(4)), r"'1' \(LayerNorm\).*each channel by itself"),
    "a norm of a crop": (second(Written(lambda h: F.group_norm(h[..., 1:], 1))), "uneven parts"),
    "an activation after a norm of one": (second(chain(nn.ReLU(), nn.GroupNorm(1, 3))), r"'2'.*not Gaussian"),
    "an activation after uneven gains": (
        second(Written(lambda h, c: h * c.bias[:, None, None], conv())),
        "not Gaussian",
    ),
    "a norm after uneven gains": (
        second(Written(lambda h: F.group_norm(h * torch.arange(3.0).view(3, 1, 1), 1))),
        "differ between channels",
    ),
    "gains for positions": (
        second(Written(lambda h: h * torch.arange(16.0).view(4, 4))),
        "differ between the positions",
    ),
    "a fixed table of positions": (
        second(Written(lambda h: h + torch.arange(48.0).view(3, 4, 4))),
        "between the positions",
    ),
    "an activation of a product": (second(Written(lambda h, c: h * c(h), conv())), r"'2' \(ReLU\).*not Gaussian"),
    "dependent factors": (second(Written(lambda h: h * h.roll(1, 2))), r"'1'.*multiplies.*not independent"),
    "overlapping halves": (second(Written(lambda h: h[:, :2] * h[:, 1:])), "not independent"),
    "a gate of one channel": (second(Written(lambda h, c: h * c(h), nn.Conv2d(3, 1, 1))), "do not line up"),
    "a quotient": (second(Written(lambda h, c: h / c(h), conv())), "joins two branches with truediv"),
    "branches side by side": (second(Written(lambda h, c: torch.cat([h, c(h)], 2), conv())), "along their positions"),
    "a part of concatenated inputs": (
        Written(lambda x, a, b: b(torch.cat([a(x), x], 1)[:, :4]), conv(2), conv(4)),
        "some of the channels",
    ),
    "concatenated outputs": (
        Written(lambda x, a, b: torch.cat([a(x), b(x)], 1), pooling_net(), pooling_net()),
        "End the module",
    ),
    "a matrix over the channels": (
        second(Written(lambda h: torch.einsum("ij,bjhw->bihw", torch.eye(3), h))),
        "fixed matrix",
    ),
    "a matrix that trains": (second(Written(lambda h, a: h @ a.weight, nn.Linear(4, 4))), "fixed matrix"),
    "statistics of the inputs": (with_tail(Written(lambda x: x - x.mean(0)), conv(2)), r"'0'.*mixes the rows"),
    "inputs of other rows": (with_tail(Written(lambda x: x * x.flip(0)), conv(2)), r"'0'.*mixes the rows"),
    "random inputs": (with_tail(Written(lambda x: x + torch.randn_like(x)), conv(2)), r"'0'.*cannot be repeated"),
    "a parameter on the inputs": (
        with_tail(Written(lambda x, c: x * c.bias[:2, None, None], conv()), conv(2)),
        "to the inputs",
    ),
    "computed first weights": (with_tail(nn.utils.parametrizations.weight_norm(conv(2))), r"'0'.*plain nn.Parameter"),
    "recurrence": (second(nn.GRU(4, 4)), r"'1' \(GRU\).*Conv1d"),
    "a layer called twice": (second(Written(lambda h, c: c(c(h)), conv())), r"'1.layers.0'.*shares.*layer of its own"),
    "tied weights": (tied(), r"'2' \(Conv2d\).*shares"),
    "two activations": (second(nn.Tanh()), r"'2' \(ReLU\).*not Gaussian.*Linear or a convolution"),
    "activation after a pool": (second(chain(nn.ReLU(), nn.AvgPool2d(1, 2))), r"'2' \(ReLU\).*not Gaussian"),
    "activation after a sum": (second(chain(nn.ReLU(), Residual(conv()))), r"'2' \(ReLU\).*not Gaussian"),
    "control flow": (second(Written(lambda h: h if h.sum() > 0 else -h)), r"'1' \(Written\).*control flow.*Sequential"),
    "dependent branches": (second(Written(lambda h: h + F.avg_pool2d(h, 3, 1, 1))), r"not independent"),
    "a skip from the inputs": (with_tail(Residual(nn.Conv2d(2, 2, 1))), r"'0' \(Residual\).*Start with"),
    "misaligned branches": (
        second(Written(lambda h, a: (h := h.flatten(1)) + a(h), nn.Linear(48, 48))),
        r"do not line up",
    ),
    "groups": (second(conv(groups=3)), r"groups=3"),
    "a learnable slope": (second(nn.PReLU()), r"LeakyReLU"),
    "computed weights": (second(nn.utils.parametrizations.weight_norm(conv())), r"'1'.*plain nn.Parameter"),
    "lazy weights": (second(nn.LazyConv2d(3, 1)), r"'1' \(LazyConv2d\).*Call the module once"),
    "softmax": (chain(*pooling_net(), nn.LogSoftmax(-1)), r"'8' \(LogSoftmax\).*logits"),
    "a cumulative product": (second(Written(lambda h: h.cumprod(-1))), r"cumprod.*neither elementwise"),
    "a logarithm": (around(torch.log), r"log\(z\).*not finite"),
    "a stopped gradient": (second(Written(lambda h: h.detach())), r"stops the gradient"),
    "a mask": (second(Written(lambda h: h[h > 0])), r"getitem.*neither elementwise"),
    "a zero factor": (second(Written(lambda h: 0 * h)), r"multiplies by zero"),
    "a last activation": (chain(*pooling_net(), nn.Sigmoid()), r"'8' \(Sigmoid\).*End the module with a Linear"),
    "no weights": (nn.Flatten(), r"End the module with a Linear"),
    "outputs at positions": (conv(2), r"several positions.*Flatten"),
    "two outputs": (Written(lambda x, c: (c(x), x), conv(2)), r"one tensor"),
    "a mean over channels": (second(Written(lambda h: h.mean(1))), r"adds up the channels"),
    "a mean over rows": (second(Written(lambda h: h.mean(0))), r"rows of a batch"),
    "weights over positions": (second(nn.Linear(4, 4)), r"'1' \(Linear\).*mixes positions"),
    "channels as positions": (second(chain(Written(lambda h: h.transpose(1, 2)), conv(4))), r"channels for positions"),
    "padding with ones": (second(nn.ConstantPad2d(1, 1.0)), r"Pad with zeros"),
    "padding before an activation": (second(nn.ZeroPad2d(1)), r"padded zeros"),
    "a part changed in place": (second(Written(lambda h: [h[:, :1].relu_(), h][1])), r"part of a tensor in place"),
    "wrong channels": (with_tail(conv(3)), r"'0' \(Conv2d\).*3 channels.*\(2, 4, 4\).*input_shape"),
    "wrong features": (with_tail(conv(2), features=50), r"'3' \(Linear\).*50 features.*\(48,\).*input_shape"),
    "too small an image": (with_tail(nn.Conv2d(2, 3, 5)), r"'0' \(Conv2d\).*input_shape"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_limit_is_refused_with_its_name_and_a_substitute(name):
    module, message = REFUSED[name]
    with pytest.raises(ValueError, match=message) as refusal:
        NNGPKernel.from_module(module, SHAPE)
    assert ("MonteCarloKernel(make_module, (2, 4, 4))" in str(refusal.value)) == ("input_shape" not in message)
