"""Each layer's limit as a plain formula over all pairs of positions, with the module's own variances."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn


def outer(one, two=None):
    return one[:, :, None, None] * (one if two is None else two)


@dataclass
class Limit:
    """Second moments and tangent kernels are ``n x positions x n x positions``, and means are ``n x positions``."""

    moment: torch.Tensor
    tangent: torch.Tensor
    mean: torch.Tensor
    grid: tuple
    channels: int

    @classmethod
    def of(cls, x):
        """Of inputs with the channels first."""
        flat = x.reshape(*x.shape[:2], -1)
        moment = torch.einsum("acp,bcq->apbq", flat, flat) / x.size(1)
        return cls(moment, 0 * moment, flat.mean(1), x.shape[2:], x.size(1))

    @classmethod
    def of_table(cls, ids, table, padding=None):
        equal = ((ids[:, :, None, None] == ids) & (ids != (-1 if padding is None else padding))).double()
        return cls(table[table != 0].square().mean() * equal, equal, 0.0 * ids, ids.shape[1:], table.size(-1))

    @property
    def square(self):
        return torch.einsum("apap->ap", self.moment)

    def mapped(self, function):
        """By a linear function of ``n x 1 x positions`` tensors. Each channel of its result is an independent tap."""
        response = function(torch.eye(math.prod(self.grid)).view(-1, 1, *self.grid))
        maps = response.reshape(*response.shape[:2], -1)
        moment, tangent = (
            torch.einsum("ptr,apbq,qts->arbs", maps, each, maps) / maps.size(1) for each in (self.moment, self.tangent)
        )
        return replace(self, moment=moment, tangent=tangent, mean=self.mean @ maps.mean(1), grid=response.shape[2:])

    def flat(self):
        return replace(self.mapped(lambda z: z.flatten(1)), channels=self.channels * math.prod(self.grid))

    def through(self, layer):
        """A bias that is constant is a mean."""
        read, (units, *taps) = self, (len(layer.weight), *layer.weight.shape[2:])
        if isinstance(layer, nn.modules.conv._ConvNd):
            impulses = torch.eye(math.prod(taps)).view(-1, 1, *taps)
            parameters = {"weight": impulses.transpose(0, 1) if layer.transposed else impulses, "bias": None}
            read, units = self.mapped(lambda z: torch.func.functional_call(layer, parameters, z)), layer.out_channels
        fan_in, bias = layer.weight.numel() / units, torch.zeros(1) if layer.bias is None else layer.bias
        w, mean = fan_in * layer.weight.square().mean(), bias[0] * (bias == bias[0]).all()
        tangent = w * read.tangent + fan_in * read.moment + (layer.bias is not None)
        return Limit(w * read.moment + bias.square().mean(), tangent, 0 * read.mean + mean, read.grid, units)

    def relu(self):
        """Integrates over the first unit, where it is positive, what the second is expected to be."""
        covariance, std = self.moment - outer(self.mean), (self.square - self.mean.square()).sqrt()
        points, weights = map(torch.tensor, np.polynomial.legendre.leggauss(400))
        start = (-self.mean / std).clamp(-9, 9)[:, :, None, None, None]
        z, half = start + (9 - start) * (points + 1) / 2, (9 - start) / 2
        weights = weights * half * _density(z)
        first, slope = (
            outer(std, 1 + 0 * std)[..., None] * z + outer(self.mean, 1 + 0 * std)[..., None],
            covariance / outer(std, 1 + 0 * std),
        )
        centre, rest = self.mean[..., None] + slope[..., None] * z, (std.square() - slope.square())[..., None]
        rest = rest.where(rest > 1e-13 * std[..., None].square(), 1e-100).sqrt()
        above = torch.special.ndtr(centre / rest)
        moment = (weights * first * (centre * above + rest * _density(centre / rest))).sum(-1)
        mean = (weights * first).sum(-1)[:, :, 0, 0]
        return replace(self, moment=moment, tangent=self.tangent * (weights * above).sum(-1), mean=mean)

    def sin(self):
        covariance, variance = self.moment - outer(self.mean), self.square - self.mean.square()
        damping, means = (-variance / 2).exp(), (self.mean[:, :, None, None], self.mean)
        apart, together = covariance.exp() * torch.sub(*means).cos(), (-covariance).exp() * torch.add(*means).cos()
        moment, slopes = outer(damping) * (apart - together) / 2, outer(damping) * (apart + together) / 2
        return replace(self, moment=moment, tangent=self.tangent * slopes, mean=damping * self.mean.sin())

    def affine(self, gain, shift=0.0):
        """Numbers for each row and position, or one for all."""
        gain, shift = gain + 0 * self.mean, shift + 0 * self.mean
        moment = outer(gain) * self.moment + outer(gain * self.mean + shift) - outer(gain * self.mean)
        return replace(self, moment=moment, tangent=outer(gain) * self.tangent, mean=gain * self.mean + shift)

    def norm(self, eps=1e-5, *, centres=True, over_positions=False, of=None):
        """With the statistics of ``of``."""
        mean, square = (
            each.mean(1, keepdim=True) if over_positions else each for each in ((of or self).mean, (of or self).square)
        )
        gain = (square - centres * mean.square() + eps).rsqrt()
        return self.affine(gain, -(centres * mean) * gain)

    def __add__(self, other):
        moment = self.moment + other.moment + outer(self.mean, other.mean) + outer(other.mean, self.mean)
        return replace(self, moment=moment, tangent=self.tangent + other.tangent, mean=self.mean + other.mean)

    def __mul__(self, other):
        tangent = self.tangent * other.moment + self.moment * other.tangent
        return replace(self, moment=self.moment * other.moment, tangent=tangent, mean=self.mean * other.mean)


def concatenated(*parts):
    channels = sum(each.channels for each in parts)
    fields = ("moment", "tangent", "mean")
    means = (sum(getattr(each, name) * each.channels for each in parts) / channels for name in fields)
    return Limit(*means, parts[0].grid, channels)


def _density(z):
    return (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
