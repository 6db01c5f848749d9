"""Two gloo processes on loopback, started by torchrun."""

import os
import subprocess
import sys

import pytest

from gp_deker.distributed import shared_tiles

from ..support import ROOT

LOST = "Rank 0 of 2 has lost another rank"
#: What ranks 0 and 1 report. The last scenario ends rank 1.
EXPECTED = {
    "results_match_dense": ["passed"] * 2,
    "a_convolutional_kernel_matches_dense": ["passed"] * 2,
    "ranks_share_a_classifiers_images": ["passed"] * 2,
    "each_rank_computes_half": ["passed"] * 2,
    "ranks_agree_on_probes_and_fits": ["passed"] * 2,
    "mismatched_inputs": ["mismatched inputs or hyperparameters"] * 2,
    "mismatched_targets": ["mismatched targets"] * 2,
    "mismatched_sizes": ["mismatched data sizes"] * 2,
    "one_rank_skips_a_call": ["different steps (product and leaving)"] * 2,
    "one_rank_raises": [LOST, "its own error"],
    "one_rank_stalls": [LOST, "Rank 1 of 2 has lost another rank"],
    "one_rank_dies": [LOST],
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launcher = ["torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, "-m", *launcher, "--local-addr=127.0.0.1", "-m", "tests.distributed.rank"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    # A hang would end here, long before shared_tiles' own timeout.
    subprocess.run([*command, folder, *EXPECTED], cwd=ROOT, env=os.environ | loopback, check=True, timeout=300)
    return [dict(line.split(" ", 1) for line in (folder / rank).read_text().splitlines()) for rank in "01"]


@pytest.mark.xdist_group("distributed")
@pytest.mark.parametrize("scenario", EXPECTED)
def test_two_ranks(scenario, reports):
    for expected, report in zip(EXPECTED[scenario], reports, strict=False):
        assert expected in report[scenario]


def test_a_plain_process_is_rank_zero():
    with shared_tiles() as rank:
        assert rank == 0
    with pytest.raises(ValueError, match="timeout must be"), shared_tiles(timeout=0):
        pass
