"""dcp.Reader and dcp.Writer under FSDP on four real ranks, with checkpoints from three."""

import pytest

from python_api.rank_jobs import SCENARIOS, WORLD, run_scenarios, save_sources
from recipes.ranks import launch


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    launch(save_sources, 3, seed=1, folder=folder)
    launch(run_scenarios, WORLD, seed=2, timeout_s=300, folder=folder)
    return folder


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_live_job(logs, scenario):
    for rank in range(WORLD):
        if failure := (logs / f"{scenario}.{rank}.log").read_text():
            pytest.fail(f"rank {rank}: {failure}", pytrace=False)
