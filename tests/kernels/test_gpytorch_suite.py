"""GPyTorch's own kernel test case, for each kind of kernel, in its default float32."""

from functools import partial

import pytest
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from torch import nn

from gp_deker import NTKernel
from gp_deker.activations import ReLU

from ..support import shares_loops, varied_kernels

NAMES = [name for name in dir(BaseKernelTestCase) if name.startswith("test_")]


def case_for(build):
    class Case(BaseKernelTestCase):
        def create_kernel_no_ard(self, **kwargs):
            return build(**kwargs)

        def create_kernel_ard(self, num_dims, **kwargs):
            return build(ard_num_dims=num_dims, **kwargs)

        # Fewer rows than GPyTorch's 50 keep the whole grid quick; the ReLU kernels run at its own size.
        def create_data_double_batch(self):
            return super().create_data_double_batch()[..., : self.rows, :]

        def assertEqual(self, first, second):
            assert first == second

        def assertNotEqual(self, first, second):
            assert first != second

    return Case()


@varied_kernels
@shares_loops
@pytest.mark.usefixtures("float32")
def test_base_kernel_test_case(build):
    case = case_for(build)
    is_relu = build.keywords.get("activation", build.keywords.get("family", "relu")) in ("relu", ReLU())
    case.rows = 50 if is_relu else 8
    assert NAMES
    for name in NAMES:
        torch.manual_seed(0)
        getattr(case, name)()


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("name", NAMES)
def test_base_kernel_test_case_for_a_module(name):
    features = {"test_active_dims_list": 4, "test_active_dims_range": 6}.get(name, 2)
    layers = [nn.Conv1d(1, 2, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(2, 1)]
    case = case_for(partial(NTKernel.from_module, nn.Sequential(*layers), (1, features)))
    case.rows = 50
    getattr(case, name)()
