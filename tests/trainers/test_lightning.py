"""--to lightning: Lightning loads the one file, and resumes from it."""

from pathlib import Path

import pytest
import torch

from checks import assert_same_tensors, names_in
from guides import follow_guide
from recipes.zero.launcher import Launcher
from trainers.lightning_jobs import STEPS_IN_EPOCH, Regression, fit

pytestmark = pytest.mark.filterwarnings("ignore")

STRATEGIES = ["fsdp2", "zero2", "zero3"]


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lightning")
    with Launcher() as launch:
        launch("trainers.lightning_jobs:save_sharded", 2, folder=folder)
    return folder


def weights_of(trainer):
    return trainer.lightning_module.state_dict()


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_sharded_save_loads_and_resumes_as_one_file(reshard, saves, strategy):
    Path("logs").mkdir()
    Path("logs/last.ckpt").symlink_to(saves / f"{strategy}.ckpt")
    follow_guide("Lightning", reshard.executable)

    loaded = Regression.load_from_checkpoint("model.ckpt")
    assert dict(loaded.hparams) == {"width": 5, "rate": 0.05}
    torch.testing.assert_close(loaded.state_dict(), weights_of(fit(1)))
    resumed = fit(2, resume_from="model.ckpt")
    assert resumed.global_step == 2 * STEPS_IN_EPOCH
    torch.testing.assert_close(weights_of(resumed), weights_of(fit(2)))


def test_the_file_is_checked_and_replaces_nothing_unasked(reshard, saves):
    convert = ("convert", saves / "fsdp2.ckpt", "out.ckpt", "--to", "lightning")
    reshard(*convert, "--verify")
    reshard.refuses(*convert, saying=["out.ckpt", "--force"])
    reshard(*convert, "--force", "--no-optimizer")
    assert names_in(".") == ["out.ckpt"]
    assert "optimizer_states" not in torch.load("out.ckpt")


def test_a_whole_file_can_be_cast_and_still_resumes(reshard):
    fit(1).save_checkpoint("in.ckpt")
    reshard("convert", "in.ckpt", "out", "--to", "lightning", "--dtype", "fp64", "--verify")
    assert_same_tensors(weights_of(fit(2, resume_from="out/last.ckpt")), weights_of(fit(2)))


def test_weights_of_another_framework_load(reshard):
    weights = weights_of(fit(1))
    torch.save({name.removeprefix("net."): tensor for name, tensor in weights.items()}, "in.pt")
    reshard("convert", "in.pt", "out.ckpt", "--to", "lightning", "--rename", "*=net.*")
    assert_same_tensors(Regression.load_from_checkpoint("out.ckpt", width=5).state_dict(), weights)
