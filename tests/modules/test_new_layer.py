"""The manual's example of a new layer is all that one takes."""

import pickle
import re
from dataclasses import dataclass
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from gp_deker import NTKernel, _saved, finite
from gp_deker._network.from_torch.dispatch import RULES, NoLimitError, over_channels
from gp_deker._network.norms import Normalize, OverChannels

from ..support import ROOT, assert_matches, dense
from .support import Written, both_evaluations


@pytest.fixture
def manuals_layer():
    (code,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "development.md").read_text(), flags=re.M | re.S)
    names = {each.__name__: each for each in (dataclass, partial, NoLimitError, Normalize, OverChannels, over_channels)}
    with mock.patch.dict(RULES), mock.patch.dict(_saved.KINDS):
        exec(code, names | {"__name__": __name__, "RULES": RULES, "saved_as": _saved.saved_as})
        yield


@both_evaluations
def test_the_layer_is_read_computed_saved_and_built(manuals_layer, evaluation):
    layers, x = (nn.Linear(20, 8), nn.Linear(8, 1)), torch.randn(4, 20)
    options = {"evaluation": evaluation, "parameterization": "ntk"}
    kernel, rms_norms = (
        NTKernel.from_module(Written(lambda x, a, b, f=f: b(f(a(x)).relu()), *layers), 20, **options)
        for f in (nn.functional.normalize, lambda h: nn.functional.rms_norm(h, (8,), eps=1e-24 / 8) / 8**0.5)
    )
    assert "UnitLength(8)" in repr(kernel)
    assert_matches(dense(pickle.loads(pickle.dumps(kernel)), x), dense(rms_norms, x))
    assert_matches(finite.empirical_ntk(finite.Network(kernel, 20, 100_000), x), dense(kernel, x), 0.03)
