import torch

from gp_deker._engine.jit.assembly import Signature
from gp_deker._engine.jit.program import Program
from gp_deker._engine.jit.routines import Slots


def elementwise(function, *inputs, cotangent=None):
    """``function`` of some vectors by a generated loop, or its gradients for a cotangent."""
    signature = Signature(Slots(inputs[0].dtype), (), (1,) * len(inputs), False, cotangent is not None, registers=1)
    program = Program(lambda run, row, columns: [run.inline(function, *columns)], signature, cost=1)
    entries = torch.empty_like(inputs[0]) if cotangent is None else cotangent
    outcome = program.run([each.detach().view(1, -1, 1) for each in inputs], entries.view(1, 1, -1, 1))
    if cotangent is None:
        return entries
    return [torch.zeros_like(cotangent) if each is None else each.flatten() for each in outcome.gradients]
