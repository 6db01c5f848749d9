"""The dense formula, and networks to try it on."""

import torch
from torch import nn

from ..finite.test_own_modules import jacobian


def outputs_by_row(module, x):
    return torch.cat([module.eval()(row[None]).detach().view(1, -1) for row in x])


def dense_covariance(module, x, x_new, precision, noise=None):
    """``rows x outputs x rows x outputs``, from the inverse of the weights' whole precision matrix."""
    training, new = jacobian(module, x), jacobian(module, x_new)
    if noise is not None:
        hessians = (1 / torch.as_tensor(noise)).expand(training.shape[:2]).diag_embed()
    else:
        logits = outputs_by_row(module, x)
        p = logits.softmax(-1) if logits.size(1) > 1 else logits.sigmoid()
        hessians = p.diag_embed() - p[:, :, None] * p[:, None]
    matrix = torch.einsum("nop,noq,nqr->pr", training, hessians, training) + precision * torch.eye(new.size(-1))
    return torch.inner(new @ matrix.inverse(), new)


def blocks_of(covariance):
    return covariance.diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def trained(x, y, steps, width=32, decay=0.0):
    outputs = y.size(1) if y.is_floating_point() else int(y.max()) + 1
    net = nn.Sequential(nn.Linear(x.size(1), width), nn.Tanh(), nn.Linear(width, outputs))
    loss = nn.functional.mse_loss if y.is_floating_point() else nn.functional.cross_entropy
    optimizer = torch.optim.Adam(net.parameters(), 0.02, weight_decay=decay)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(net(x), y).backward()
        optimizer.step()
    return net
