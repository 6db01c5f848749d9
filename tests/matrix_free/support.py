import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LargestTensor(TorchDispatchMode):
    """The most numbers that any one operation has produced."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor):
                self.size = max(self.size, each.untyped_storage().nbytes() // each.element_size())
        return result


def both(kernel, compute):
    """``compute()`` with the kernel matrix-free, and dense."""
    results = []
    for choice in (True, False):
        for module in kernel.modules():
            if hasattr(module, "matrix_free"):
                module.matrix_free = choice
        results.append(compute())
    return results
