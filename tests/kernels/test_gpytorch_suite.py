"""GPyTorch's own kernel test case, for every kernel, in its default float32."""

import pytest
import torch
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

from gp_deker.activations import ReLU

from ..support import every_kernel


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


@every_kernel
@pytest.mark.usefixtures("float32")
def test_base_kernel_test_case(build):
    case = case_for(build)
    is_relu = build.keywords.get("activation", build.keywords.get("family", "relu")) in ("relu", ReLU())
    case.rows = 50 if is_relu else 8
    names = [name for name in dir(BaseKernelTestCase) if name.startswith("test_")]
    assert names
    for name in names:
        torch.manual_seed(0)
        getattr(case, name)()
