"""What a trace of calls would lose: ``from_module`` reads it rightly or refuses by name."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from gp_deker import GradientFlow, NNGPKernel, NTKernel

from ..support import GP, assert_matches, dense
from .support import Written

VARIANCES = {"weight_variance": 1.3, "bias_variance": 0.2}


def net(middle, width=3):
    """``middle(h, layer)`` lies between a first layer and a readout."""
    layers = nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 1)
    return Written(lambda x, first, second, out: out(middle(first(x), second)), *layers)


def plain(h, layer):
    return layer(h.relu()).relu()


def changed(change, middle=plain, width=3):
    module = net(middle, width)
    change(*module.layers)
    return module


def added_to_an_alias(h, layer):
    skip = h
    h += layer(h.relu())
    return h + skip


def scaled_through_an_alias(h, layer):
    skip = h.view(-1, 3)
    h *= 3
    return layer(h.relu()) + skip


def added_to_a_part(h, layer):
    part = layer(h.relu())[:, :3]
    part += h
    return part


def seen_through_a_part(h, layer):
    part = h[:, :2]
    part *= 5
    return plain(h, layer)


def written_to_data(h, layer):
    h.data = 3 * h
    return plain(h, layer)


def tripled(layer, inputs, output):
    output *= 3


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, gain):
        ctx.save_for_backward(h)
        ctx.gain = gain
        return h * h.sigmoid()

    @staticmethod
    def backward(ctx, gradient):
        (h,) = ctx.saved_tensors
        return ctx.gain * gradient * h.sigmoid() * (1 + h * (1 - h.sigmoid())), None


def recording(first, second, out):
    records = []
    second.register_forward_hook(lambda layer, inputs, output: records.append(output.detach().abs().max()))
    second.register_full_backward_hook(lambda layer, inputs, outputs: records.append(outputs))


def through_a_closure():
    module = net(plain)
    first, second, out = module.layers
    module.function = lambda x, *_: out(plain(first(x), second))
    return module


#: Each with a plain spelling of what it computes.
SAME = {
    "+= on an alias": (partial(net, added_to_an_alias), lambda h, a: 2 * (h + a(h.relu()))),
    "*= on a view": (partial(net, scaled_through_an_alias), lambda h, a: 3 * h + a((3 * h).relu())),
    "+= on a part": (partial(net, added_to_a_part), lambda h, a: a(h.relu()) + h),
    "a hook in place": (
        partial(changed, lambda a, b, c: b.register_forward_hook(tripled)),
        lambda h, a: 3 * plain(h, a),
    ),
    "a hook on the input": (
        partial(changed, lambda a, b, c: b.register_forward_pre_hook(lambda layer, inputs: inputs[0] / 2)),
        lambda h, a: a(h.relu() / 2).relu(),
    ),
    "hooks that record": (partial(changed, recording), plain),
    "a true backward": (partial(net, lambda h, a: a(Swish.apply(h, 1.0))), lambda h, a: a(F.silu(h))),
    "a checkpoint": (partial(net, lambda h, a: checkpoint(plain, h, a, use_reentrant=False)), plain),
    "a test of the rank": (partial(net, lambda h, a: plain(h if h.dim() == 2 else h.flatten(1), a)), plain),
    "cast weights": (partial(net, lambda h, a: F.linear(h.relu(), a.weight.float(), a.bias.to(h)).relu()), plain),
    "an index on a device": (partial(net, lambda h, a: plain(h, a)[:, torch.tensor([2, 0, 1]).to(h.device)]), plain),
    "half precision": (partial(net, lambda h, a: plain(h.half().float(), a)), plain),
    "a closure": (through_a_closure, plain),
    "a lock": (partial(changed, lambda a, b, c: setattr(a, "lock", threading.Lock())), plain),
    "one vector of parameters": (
        partial(
            changed, lambda a, b, c: nn.utils.vector_to_parameters(torch.randn(27), [*a.parameters(), *b.parameters()])
        ),
        plain,
    ),
    "compiled": (lambda: torch.compile(net(plain)), plain),
    "data parallel": (lambda: nn.DataParallel(net(plain)), plain),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", SAME)
def test_it_is_read_as_what_it_computes(name, mode):
    modules, x = (SAME[name][0](), net(SAME[name][1])), torch.randn(3, 4)
    with mode():
        actual, expected = (dense(NTKernel.from_module(each, 4, **VARIANCES), x) for each in modules)
    assert_matches(actual, expected.clone())


def shared(first, second, out):
    out.weight = nn.Parameter(second.weight.data[1:2])


def normalized(**values):
    norm = nn.LayerNorm(3)
    for name, value in values.items():
        nn.init.constant_(getattr(norm, name), value)
    return nn.Sequential(nn.Linear(4, 3), norm, nn.Linear(3, 1))


def copied_layers():
    layer = nn.Linear(4, 4)
    return nn.Sequential(layer, nn.ReLU(), copy.deepcopy(layer))


REFUSED = {
    "a write to data": (partial(net, written_to_data), r"'layers.1' \(Linear\).*other values.*\.data"),
    "a part that others see": (partial(net, seen_through_a_part), r"'layers.1'.*other values"),
    "the batch size": (partial(net, lambda h, a: plain(h, a) / len(h)), r"'layers.2'.*other values"),
    "a test of the type": (partial(net, lambda h, a: plain(h if torch.is_tensor(h) else -2 * h, a)), "other values"),
    "a random factor": (partial(net, lambda h, a: plain(h * torch.rand(()), a)), "other values"),
    "a cast that may copy": (partial(net, lambda h, a: [h.float().mul_(2), plain(h, a)][1]), "other values"),
    "out=": (partial(net, lambda h, a: plain(torch.mul(h, 2, out=h), a)), "out="),
    "an assignment": (partial(net, lambda h, a: [h.__setitem__(0, 0), plain(h, a)][1]), "part of a tensor"),
    "a cast by keyword": (partial(net, lambda h, a: a(h.to(dtype=torch.int64).to(h.dtype))), "casts to whole numbers"),
    "a cast by name": (partial(net, lambda h, a: a(h.type("torch.LongTensor").double())), "casts to whole numbers"),
    "a cast by method": (partial(net, lambda h, a: a(h.long().double())), "casts to whole numbers"),
    "a layer made on the spot": (partial(net, lambda h, a: nn.Linear(3, 3)(plain(h, a))), "does not hold"),
    "a softmax by method": (partial(net, lambda h, a: a(h.softmax(-1))), r"softmax.*logits"),
    "a step": (partial(net, lambda h, a: a((h > 0).float())), r"step function gt\(z, 0\)"),
    "one bias for all units": (
        partial(changed, lambda a, b, c: setattr(b, "bias", nn.Parameter(torch.randn(1)))),
        r"'layers.1'.*its units share",
    ),
    "a number from the rows": (partial(net, lambda h, a: plain(h / h.max().item(), a)), "max"),
    "one storage": (
        partial(changed, lambda a, b, c: setattr(c.weight, "data", b.weight.data[:1])),
        "shares the memory",
    ),
    "a view of other weights": (partial(changed, shared), r"'layers.2'.*shares the memory.*'layers.1'"),
    "identity weights": (partial(changed, lambda a, b, c: nn.init.eye_(b.weight)), "constant 1.*weight_variance="),
    "copied layers": (copied_layers, r"'2'.*copy of that of '0'"),
    "a gain of zero": (partial(normalized, weight=0.0), r"'1' \(LayerNorm\).*gain of zero"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_is_refused(name):
    with pytest.raises(ValueError, match=REFUSED[name][1]):
        NNGPKernel.from_module(REFUSED[name][0](), 4)


def test_a_constant_bias_is_taken_in_the_readout_or_with_a_variance_of_ones_own():
    x, last = torch.randn(3, 4), nn.Linear(4, 3)
    nn.init.constant_(last.bias, 2.0)
    assert_matches(dense(NNGPKernel.from_module(last, 4, weight_variance=4), x), x @ x.T + 4)
    actual, expected = (
        NNGPKernel.from_module(each, 4, **VARIANCES)
        for each in (changed(lambda a, b, c: nn.init.ones_(b.bias)), net(plain))
    )
    assert_matches(dense(actual, x), dense(expected, x))


def test_a_gain_of_five_gives_25_times_the_covariance():
    x, options = torch.randn(3, 4), {"weight_variance": 1, "bias_variance": [1, 0]}
    plain, large = (dense(NNGPKernel.from_module(normalized(weight=gain), 4, **options), x) for gain in (1.0, 5.0))
    assert_matches(large, 25 * plain.detach())


def with_a_factor():
    module = net(None)
    module.scale = nn.Parameter(torch.zeros(()))
    module.function = lambda x, first, second, out: out(plain(first(x) * module.scale.exp(), second))
    return module


def tenth(gradient):
    return gradient / 10


OTHER_GRADIENTS = {
    "no_grad": partial(net, lambda h, a: torch.no_grad()(a)(h.relu()).relu()),
    "a custom backward": partial(net, lambda h, a: a(Swish.apply(h, 0.1)).relu()),
    "a reversed gradient": partial(net, lambda h, a: a(Swish.apply(h, -1.0)).relu()),
    "a module's hook": partial(changed, lambda a, b, c: b.register_full_backward_hook(lambda _, i, o: (tenth(i[0]),))),
    "a weight's hook": partial(changed, lambda a, b, c: b.weight.register_hook(tenth)),
    "a learnable factor": with_a_factor,
    "behind dead units": partial(
        changed,
        lambda a, b, c: [b.bias.data.sub_(100), nn.init.zeros_(c.weight)],
        lambda h, a: a(Swish.apply(h, 0.1)).relu(),
    ),
}


@pytest.mark.parametrize("name", OTHER_GRADIENTS)
def test_other_gradients_are_refused_where_they_matter(name):
    module, x = OTHER_GRADIENTS[name](), torch.randn(3, 4)
    with pytest.raises(ValueError, match=r"parameter '(layers|scale).*another gradient.*EmpiricalNTKernel"):
        NTKernel.from_module(module, 4, **VARIANCES)
    twin = net(
        plain if name in ("no_grad", "a learnable factor") or "hook" in name else lambda h, a: a(F.silu(h)).relu()
    )
    models = [GP(x, x[:, 0], NNGPKernel.from_module(each, 4, **VARIANCES)) for each in (module, twin)]
    assert_matches(*(GradientFlow(each, "readout")(2 * x, 1.0).mean for each in models))
    with pytest.raises(ValueError, match="another gradient"):
        GradientFlow(models[0], "all")(x, 1.0)


def test_a_frozen_branch_without_gradients_is_left_out_of_the_tangent_kernel():
    frozen, trained, x = net(plain).requires_grad_(False), net(plain, 5), torch.randn(3, 4)
    both = Written(lambda x, a, b: torch.no_grad()(a)(x) + b(x), frozen, trained)
    assert_matches(*(dense(NTKernel.from_module(each, 4), x) for each in (both, trained)))


@pytest.mark.parametrize("gain", [0.1, 30.0])
def test_a_deep_module_that_fades_or_is_chaotic_is_not_refused(gain):
    layers = [each for _ in range(300) for each in (nn.Linear(6, 6), nn.Tanh())]
    for layer in layers[::2]:
        layer.weight.data *= gain
    assert NTKernel.from_module(nn.Sequential(*layers[:-1]).float(), 6).depth == 299


def test_a_forward_that_writes_to_its_weights_leaves_the_users_alone():
    module = net(lambda h, a: [a.weight.data.clamp_(-0.1, 0.1), plain(h, a)][1])
    before = copy.deepcopy(module.state_dict())
    NTKernel.from_module(module, 4)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(each.grad is None for each in module.parameters())


def test_another_thread_can_run_modules_meanwhile():
    def meanwhile(h, layer):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(lambda: nn.Linear(2, 3)(torch.ones(5, 2)).sum().item() != 0).result() is True
        return plain(h, layer)

    x = torch.randn(3, 4)
    assert_matches(*(dense(NTKernel.from_module(net(each), 4, **VARIANCES), x) for each in (meanwhile, plain)))
