"""accelerate loads what convert writes, on another number of ranks."""

from functools import partial
from itertools import product

import pytest
import torch

from checks import Command, assert_same_tensors, without_steps
from convert.accelerate_jobs import load, results_of, resume, save_and_carry_on

KINDS = {"fsdp": "SHARDED", "fsdp-full": "FULL"}
VERSIONS = (1, 2)

# Saved on 4 ranks and on 2. Neither 3 nor 5 divides the sizes, and some shards are empty.
CASE_FOR_WORLD = {3: "fsdp/dcp-hsdp-2x2", 5: "fsdp/dcp-app-state-w2"}

# The FSDP version that saves, the target, and the FSDP version that resumes.
RESUMES = list(product(VERSIONS, KINDS, VERSIONS))


@pytest.fixture(scope="module", params=CASE_FOR_WORLD, ids="{}-ranks".format)
def loaded(request, executable, cases, tmp_path_factory):
    world, folder = request.param, tmp_path_factory.mktemp("loads")
    case = CASE_FOR_WORLD[world]
    for to in KINDS:
        Command(executable)("convert", cases.input(case), folder / to, "--to", to, "--dp", world)
    jobs = {
        (to, version): partial(load, to, version, KINDS[to], net={"depth": 1})
        for to, version in product(KINDS, VERSIONS)
    }
    return case, results_of(jobs, world, folder)


@pytest.mark.parametrize("version", VERSIONS, ids="fsdp{}".format)
@pytest.mark.parametrize("to", KINDS)
def test_the_live_model_and_optimizer_hold_the_saved_bits(cases, loaded, to, version):
    case, results = loaded
    live = results[to, version]
    assert_same_tensors(live["weights"], cases.expected(case))
    assert_same_tensors(live["slots"], without_steps(cases.expected(case, "optimizer")))
    assert live["steps"] == {3}


@pytest.fixture(scope="module")
def runs(executable, tmp_path_factory):
    """Runs on 4 ranks that saved halfway and never stopped, and their second halves on 3."""
    folder = tmp_path_factory.mktemp("runs")
    jobs = {v: partial(save_and_carry_on, f"saved{v}", v, "SHARDED") for v in VERSIONS}
    unbroken = results_of(jobs, 4, folder)
    for v, to in product(VERSIONS, KINDS):
        Command(executable)("convert", f"saved{v}", f"{to}{v}", "--to", to, "--dp", 3, cwd=folder)
    jobs = {(v, to, w): partial(resume, f"{to}{v}", w, KINDS[to]) for v, to, w in RESUMES}
    return unbroken, results_of(jobs, 3, folder)


@pytest.mark.parametrize(("saver", "to", "loader"), RESUMES)
def test_a_run_moved_from_4_ranks_to_3_goes_on_as_if_it_never_stopped(runs, saver, to, loader):
    unbroken, resumed = runs
    got, want = resumed[saver, to, loader], unbroken[saver]
    assert got["rates"] == want["rates"]
    torch.testing.assert_close(got["weights"], want["weights"], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(got["slots"], want["slots"], rtol=1e-3, atol=1e-6)
