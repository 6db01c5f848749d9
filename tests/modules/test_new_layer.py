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
from gp_deker._network.from_torch.calls import RULES, Rules
from gp_deker._network.layer import Layer
from gp_deker._network.operation import Operation, OverChannels

from ..support import ROOT, assert_matches, dense
from .support import Written, both_evaluations


@pytest.fixture
def manuals_layer():
    (code,) = re.findall(r"^```py\n(.*?)^```", (ROOT / "docs" / "development.md").read_text(), flags=re.M | re.S)
    names = {each.__name__: each for each in (dataclass, partial, torch, Layer, Operation, OverChannels, Rules)}
    with mock.patch.dict(RULES), mock.patch.dict(_saved.KINDS):
        exec(code, names | {"__name__": __name__, "RULES": RULES, "saved_as": _saved.saved_as})
        yield


@both_evaluations
def test_the_layer_is_read_computed_saved_and_built(manuals_layer, evaluation):
    layers, x = (nn.Linear(3, 8), nn.Linear(8, 1)), torch.randn(4, 3)
    options = {"evaluation": evaluation, "parameterization": "ntk"}
    kernel, layer_norms = (
        NTKernel.from_module(Written(lambda x, a, b, f=f: b(f(a(x), (8,), eps=0.1).relu()), *layers), 3, **options)
        for f in (nn.functional.rms_norm, nn.functional.layer_norm)
    )
    assert "RMSNorm(eps=0.1)" in repr(kernel)
    assert_matches(dense(pickle.loads(pickle.dumps(kernel)), x), dense(layer_norms, x))
    assert_matches(finite.empirical_ntk(finite.Network(kernel, 3, 100_000), x), dense(kernel, x), 0.03)
