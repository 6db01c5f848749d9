"""The supported layers in other arrangements than the zoo's. Each is a function of the width, and an input shape."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from .zoo import OUT, Net, conv, he

#: Each name has ``(build, shape)``.
ARRANGEMENTS = {}
IMAGE, D = (3, 4, 4), 14
MIXING = torch.arange(20.0).sin().view(4, 5)


def arrangement(*shape):
    def register(build):
        ARRANGEMENTS[build.__name__] = build, shape
        return build

    return register


def inputs(name, count=3):
    shape = ARRANGEMENTS[name][1]
    return torch.randint(0, 4, (count, *shape)).double() if "token" in name else torch.randn(count, *shape)


def with_gain(norm, gain, shift=None):
    nn.init.constant_(norm.weight, gain)
    if shift is not None:
        nn.init.constant_(norm.bias, shift)
    return norm


def head(w):
    return nn.Linear(w, OUT, bias=False)


def pooled(w):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), head(w)


@arrangement(*IMAGE)
def standardised_images(w):
    def run(m, x):
        x = (x / 2 - m.mean) / m.std
        return m.body(F.max_pool2d(x, 2, 1))

    statistics = {"mean": torch.tensor([0.5, -0.3, 0.1]).view(3, 1, 1), "std": torch.tensor([1, 2, 0.5]).view(3, 1, 1)}
    return he(Net(run, **statistics, body=nn.Sequential(conv(3, w), nn.ReLU(), *pooled(w))))


@arrangement(2)
def radiance_field(w):
    def run(m, x):
        encoded = torch.cat([x, *(f(2**k * x) for k in range(3) for f in (torch.sin, torch.cos))], -1)
        return m.c(m.b(torch.cat([encoded, m.a(encoded).relu()], -1)).relu())

    return he(Net(run, a=nn.Linear(14, w), b=nn.Linear(w + 14, w), c=head(w)))


@arrangement(1)
def uniform_tanh(w):
    return Net(lambda m, x: m.b(torch.tanh(3 * m.a(x))), a=nn.Linear(1, w), b=head(w))


@arrangement(2)
def uniform_relu_after_a_norm(w):
    return nn.Sequential(nn.Linear(2, w), with_gain(nn.LayerNorm(w), 2, -1), nn.ReLU(), nn.LayerNorm(w), head(w))


@arrangement(1, 5)
def uniform_convolution(w):
    return Net(lambda m, x: m.b(torch.sin(4 * m.a(x)).mean(-1)), a=nn.Conv1d(1, w, 2), b=head(w))


@arrangement(D)
def biases_with_a_mean(w):
    layers = nn.Linear(D, w), nn.GELU(), nn.Linear(w, w), nn.RMSNorm(w), nn.LeakyReLU(0.3), head(w)
    net = he(nn.Sequential(*layers))
    nn.init.normal_(net[0].bias, -1, 0.5)
    nn.init.uniform_(net[2].bias, 0, 2)
    return net


@arrangement(*IMAGE)
def constant_bias_and_padded_pool(w):
    layers = conv(3, w), nn.AvgPool2d(3, 1, 1), nn.GroupNorm(2, w), nn.ReLU(), conv(w, w), nn.AvgPool2d(3, 2, 1)
    return he(nn.Sequential(*layers, conv(w, w), *pooled(w)), bias=1.5)


@arrangement(*IMAGE)
def norms_after_activations(w):
    first = conv(3, w), nn.ReLU(), nn.AvgPool2d(2, 1), with_gain(nn.GroupNorm(4, w), 2, 0.5)
    second = conv(w, w), nn.Sigmoid(), with_gain(nn.BatchNorm2d(w), -1.5, 1), nn.Flatten(), nn.LayerNorm(9 * w)
    return he(nn.Sequential(*first, *second, head(9 * w)))


@arrangement(D)
def uneven_gains(w):
    norm = nn.LayerNorm(w)
    nn.init.uniform_(norm.weight, 0, 3)
    nn.init.normal_(norm.bias, 1)
    return he(nn.Sequential(nn.Linear(D, w), nn.ReLU(), norm, nn.Linear(w, w), nn.ReLU(), head(w)))


@arrangement(*IMAGE)
def dense_block(w):
    def run(m, x):
        h = torch.cat([x, m.stem(x)], 1)
        h = torch.cat([h, m.a(m.first(h).relu())], 1)
        return m.head(m.second(h).relu().mean((2, 3)))

    norms = {"first": with_gain(nn.BatchNorm2d(w + 3), 1, 0.5), "second": nn.BatchNorm2d(3 * w + 3)}
    return he(Net(run, stem=conv(3, w), a=conv(w + 3, 2 * w), **norms, head=head(3 * w + 3)))


@arrangement(*IMAGE)
def diffusion_block(w):
    def run(m, x):
        high = m.a(x) + m.time(x[:, :, 0].flatten(1))[:, :, None, None]
        low = 3 * m.b(high.relu())
        both = torch.cat([high, F.interpolate(low, scale_factor=2, mode="bilinear")], 1)
        return m.head(m.norm(both).relu().mean((2, 3)))

    parts = {"a": conv(3, w), "time": nn.Linear(12, w), "b": conv(w, 2 * w, stride=2), "norm": nn.GroupNorm(2, 3 * w)}
    return he(Net(run, **parts, head=head(3 * w)))


@arrangement(D)
def norm_of_a_concatenation(w):
    def run(m, x):
        return m.head(m.norm(torch.cat([m.a(x).relu(), 3 * m.b(x).sigmoid(), (x + 2).repeat(1, w // D)], 1)))

    total = 2 * w + w // D * D
    return he(Net(run, a=nn.Linear(D, w), b=nn.Linear(D, w), norm=nn.LayerNorm(total), head=head(total)))


@arrangement(*IMAGE)
def flattened_and_pooled(w):
    def run(m, x):
        h = m.a(x)
        return m.head(torch.cat([F.avg_pool2d(h, 2).flatten(1), 2 * m.b(h.relu()).mean((2, 3))], 1).relu())

    return he(Net(run, a=conv(3, w), b=conv(w, w), head=head(5 * w)))


@arrangement(D)
def split_gates(w):
    def run(m, x):
        value, gate = m.b(F.glu(m.a(x))).chunk(2, -1)
        return m.head(m.norm(value.relu() * gate.relu()))

    return he(Net(run, a=nn.Linear(D, 2 * w), b=nn.Linear(w, 2 * w), norm=nn.LayerNorm(w), head=head(w)), bias=0.5)


@arrangement(D)
def modulated(w):
    def run(m, x):
        h = m.a(x).relu() * (1 + m.gain(x)) + m.shift(x)
        return m.head(torch.cat([h, m.b(h)], 1) + m.c(h))

    layers = {name: nn.Linear(D, w) for name in ("a", "gain", "shift")}
    return he(Net(run, **layers, b=nn.Linear(w, w), c=nn.Linear(w, 2 * w), head=head(2 * w)))


@arrangement(*IMAGE)
def squeeze_and_excite(w):
    def run(m, x):
        h = m.a(x).relu()
        return m.head((h * m.b(h.mean((2, 3), keepdim=True)).relu()).mean((2, 3)))

    return he(Net(run, a=conv(3, w), b=nn.Conv2d(w, w, 1), head=head(w)))


@arrangement(5, D)
def points_with_a_global_feature(w):
    def run(m, x):
        h = m.a(x).relu()
        everywhere = h.mean(1, keepdim=True).expand_as(h)
        return m.head(m.b(torch.cat([everywhere, h, x], -1)).relu().mean(1))

    return he(Net(run, a=nn.Linear(D, w), b=nn.Linear(2 * w + D, w), head=head(w)))


@arrangement(5, D)
def signed_graph(w):
    def run(m, x):
        h = m.b(torch.einsum("ij,bjc->bic", m.mixing, m.a(x)).relu())
        return m.head((h.mT @ m.mixing).relu().flatten(1))

    return he(
        Net(run, mixing=MIXING.to(torch.get_default_dtype()), a=nn.Linear(D, w), b=nn.Linear(w, w), head=head(5 * w))
    )


@arrangement(D, 3)
def upsampled(w):
    up = nn.ConvTranspose1d(w, w, 3, stride=2, padding=1, output_padding=1, dilation=2)
    layers = nn.Conv1d(D, w, 2), nn.Upsample(scale_factor=2), nn.ReLU(), up, nn.ReLU(), nn.AdaptiveAvgPool1d(2)
    return he(nn.Sequential(*layers, nn.Flatten(), head(2 * w)))


@arrangement(2, 3, 2, 3)
def volumes(w):
    def run(m, x):
        h = m.b(F.avg_pool3d(m.a(x).relu(), (2, 1, 2), 1)).relu()
        return m.head(h.mean(2).mean((2, 3)))

    return he(Net(run, a=nn.Conv3d(2, w, 2, padding=1), b=nn.ConvTranspose3d(w, w, (2, 1, 1)), head=head(w)))


@arrangement(4)
def tokens_with_positions(w):
    def run(m, x):
        h = math.sqrt(2) * m.words(x.long()) + m.places(torch.arange(x.size(1)))
        return m.head(m.a(m.norm(h)).relu().mean(1))

    tables = {"words": nn.Embedding(5, w, padding_idx=0), "places": nn.Embedding(40, w)}
    return he(Net(run, **tables, norm=nn.LayerNorm(w), a=nn.Linear(w, w), head=head(w)))


@arrangement(3)
def tokens_beside_numbers(w):
    def run(m, x):
        first, second = m.table(x[:, 0].long()), F.one_hot(x[:, 1].long(), 4).float()
        return m.head(torch.cat([first.relu(), m.a(torch.cat([second, x[:, 2:]], 1)).relu()], 1))

    return he(Net(run, table=nn.Embedding(4, w), a=nn.Linear(5, w), head=head(2 * w)))


@arrangement(*IMAGE)
def patches_with_positions(w):
    def run(m, x):
        h = m.patches(x).flatten(2).transpose(1, 2) + m.places
        return m.head((h + m.gain * m.a(h.relu())).relu().mean(1))

    net = Net(run, patches=nn.Conv2d(3, w, 2, 2), a=nn.Linear(w, w), head=head(w))
    net.places, net.gain = nn.Parameter(2 * torch.randn(1, 4, w)), nn.Parameter(torch.full((w,), 0.5))
    return he(net)
