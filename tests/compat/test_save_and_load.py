"""Saving and loading on real ranks. Each function here but the tests runs on every rank."""

import os
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate.optimizer import AcceleratedOptimizer
from torch.distributed.checkpoint.api import CheckpointException

from checks import assert_same_tensors, read_file
from compat.jobs import (
    BY_BLOCK,
    HAS_1_16,
    OURS,
    THEIRS,
    Job,
    Outcomes,
    adamw,
    named,
    needs_1_16,
    small_net,
)
from recipes.answers import live_weights
from recipes.models import Tiny

SETUPS = [(1, "FULL"), (1, "LOCAL"), (1, "SHARDED"), (2, "FULL"), (2, "SHARDED")]
ORIGINAL = {"use_orig_params": True}
tied_net = partial(small_net, tied=True)


def files_in(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))


def each_side_loads_the_other(version, kind, index):
    new_job = partial(Job, version, kind, **BY_BLOCK)
    job = new_job().trained()
    want = job.save(OURS, "ours", index)
    job.save(THEIRS, "theirs", index)
    assert files_in("ours") == files_in("theirs")
    # accelerate loads only the state that an optimizer already has.
    new_job().trained(1).load(THEIRS, "ours", index).assert_is(want)
    new_job().trained(1).load(OURS, "theirs", index).assert_is(want)


def each_side_loads_the_others_rank_files(version, kind, index):
    new_job = partial(Job, version, kind, **BY_BLOCK)
    job = new_job().trained()
    want = job.save(OURS, "ours", index, use_dcp=False)
    job.save(THEIRS, "theirs", index, use_dcp=False)
    assert files_in("ours") == files_in("theirs")
    assert f"optimizer_{index}_rank1.bin" in files_in("ours")
    new_job().trained(1).load(THEIRS, "ours", index, use_dcp=False).assert_is(want)
    new_job().load(OURS, "theirs", index, use_dcp=False).assert_is(want)


def use_dcp_chooses_between_two_saves_in_a_folder():
    saves = {
        use_dcp: Job(2, "SHARDED").trained().save(OURS, "save", use_dcp=use_dcp)
        for use_dcp in (True, False)
    }
    for use_dcp, want in saves.items():
        Job(2, "SHARDED").load(OURS, "save", use_dcp=use_dcp).assert_is(want)


def an_optimizer_with_a_scaler_is_saved_before_its_first_step():
    job = Job(2, "SHARDED")
    job.optimizer = AcceleratedOptimizer(
        job.optimizer.optimizer, scaler=torch.amp.GradScaler("cpu")
    )
    want = job.save(OURS, "save")
    Job(2, "SHARDED").load(OURS, "save").assert_is(want)


def a_new_optimizer_takes_the_same_next_step(version, kind, **options):
    job = Job(version, kind, **BY_BLOCK, **options).trained()
    want = job.save(OURS, "save")
    resumed = Job(version, kind, **BY_BLOCK, **options).load(OURS, "save")
    resumed.assert_is(want)
    for one in (job, resumed):
        torch.manual_seed(0)
        one.trained(1)
    resumed.assert_is(job.snapshot())


def indices_keep_saves_apart():
    saves = [Job(1, kind).trained().save(OURS, "save", i) for i, (_, kind) in enumerate(SETUPS[:3])]
    job = Job(2, "SHARDED")
    for index, want in enumerate(saves):
        job.load(OURS, "save", index).assert_is(want)
    with pytest.raises(FileNotFoundError, match="pytorch_model_fsdp_3"):
        job.load_model(OURS, "save", 3)
    with pytest.raises(FileNotFoundError, match=r"optimizer_3\.bin"):
        job.load_optimizer(OURS, "save", 3)


def the_plugins_own_type_is_preferred():
    saves = {kind: Job(1, kind).trained().save(OURS, "save") for _, kind in SETUPS[:3]}
    for kind, want in saves.items():
        job = Job(1, kind)
        job.load_model(OURS, "save")
        assert_same_tensors(live_weights(job.model), want.weights)


def any_folder_name_and_the_inner_folders_do():
    folder = Path("optimizer-study", "pytorch_model_fsdp")
    want = Job(2, "SHARDED").trained().save(OURS, folder)
    Job(2, "SHARDED").load(OURS, folder).assert_is(want)
    job = Job(2, "SHARDED")
    job.load_model(OURS, folder / "pytorch_model_fsdp_0")
    job.load_optimizer(OURS, folder / "optimizer_0")
    job.assert_is(want)


class PartlyUsed(Tiny):
    def __init__(self, uses_both=False):
        super().__init__()
        self.uses_both = uses_both
        self.linear2.requires_grad_(uses_both)

    def forward(self, x):
        return super().forward(x) if self.uses_both else self.linear1(x)


def state_comes_and_goes_with_the_checkpoint(version, **options):
    new_job = partial(Job, version, "SHARDED", **options)
    some = new_job(PartlyUsed).trained().save(OURS, "some")
    assert not [name for name in some.slots if "linear2" in name]
    job = new_job(partial(PartlyUsed, uses_both=True)).trained(3)
    every = job.save(OURS, "every")
    job.load(OURS, "some").assert_is(some)
    # torch makes no state for an optimizer that has some, or that has gradients.
    job.model(job.random_batch()).sum().backward()
    job.load(OURS, "every").assert_is(every)


def state_for_part_of_a_flat_buffer_is_refused():
    Job(2, "SHARDED", PartlyUsed).trained().save(OURS, "save")
    with pytest.raises(ValueError, match=r"'linear2\.bias' has no state"):
        Job(1, "SHARDED", Tiny).load_optimizer(OURS, "save")


class Counting(torch.optim.SGD):
    """Keeps its step as a plain number."""

    def step(self, closure=None):
        super().step(closure)
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                self.state[parameter]["step"] = self.state[parameter].get("step", 0) + 1


def two_groups(parameters):
    first, *rest = parameters
    groups = [{"params": rest}, {"params": [first], "weight_decay": 0.0, "betas": (0.8, 0.9)}]
    return torch.optim.AdamW(groups, lr=torch.tensor(0.01), foreach=False)


def other_optimizers_resume(version, **options):
    plain, counting = partial(torch.optim.SGD, lr=0.1), partial(Counting, lr=0.1, momentum=0.9)
    for name, new in {"plain": plain, "counting": counting, "groups": two_groups}.items():
        new_job = partial(Job, version, "FULL", Tiny, new, **options)
        want = new_job().trained().save(OURS, name)
        new_job().load(OURS, name).assert_is(want)


def wrappers_in_the_names_do_not_matter(version, kind, **options):
    def wrapped():
        job = Job(version, kind, activation_checkpointing=True, **BY_BLOCK, **options)
        job.model = torch.compile(job.model, backend="eager")
        return job

    want = Job(version, kind, **BY_BLOCK, **options).trained().save(THEIRS, "plain")
    job = wrapped().load(OURS, "plain")
    job.assert_is(want)
    job.save(OURS, "wrapped")
    wrapped().load(OURS, "wrapped").assert_is(want)
    Job(2, "FULL").load(OURS, "wrapped").assert_is(want)


def a_model_that_does_not_fit_is_refused_with_every_reason(version, kind):
    Job(version, kind).save_model(OURS, "save")
    job = Job(version, kind, partial(small_net, depth=2, vocab=38))
    before = live_weights(job.model)
    with pytest.raises(CheckpointException if kind == "SHARDED" else RuntimeError) as caught:
        job.load_model(OURS, "save")
    for words in ("embed.weight", "[38, 14]", "layers.1.up.bias", "layers.1.norm.weight"):
        assert words in str(caught.value), caught.value
    assert_same_tensors(live_weights(job.model), before)


def an_optimizer_that_does_not_fit_is_refused_and_left_alone(version, **options):
    new_job = partial(Job, version, "FULL", **options)
    new_job(Tiny, adamw).trained().save_optimizer(OURS, "save")
    for job, error, words in [
        (new_job(Tiny, torch.optim.RMSprop), ValueError, r"'exp_avg' of 'linear2\.bias'"),
        (new_job(Tiny, two_groups), ValueError, "1 parameter groups"),
        (new_job(), ValueError, r"'embed\.weight' is not in"),
        (new_job(Tiny, partial(torch.optim.AdamW, amsgrad=True)), RuntimeError, "max_exp_avg_sq"),
        (new_job(partial(Tiny, width=8)), RuntimeError, r"\[8, 8\]"),
    ]:
        before = job.snapshot()
        with pytest.raises(error, match=words):
            job.load_optimizer(OURS, "save")
        job.assert_is(before)


def a_write_that_fails_on_rank_0_raises_everywhere():
    os.makedirs("save/pytorch_model_fsdp.bin/taken", exist_ok=True)
    with pytest.raises(Exception, match=r"pytorch_model_fsdp\.bin"):
        Job(2, "FULL").save_model(OURS, "save")
    assert os.path.isdir("save/pytorch_model_fsdp.bin/taken")


def an_unwrapped_model_loads_on_rank_0():
    job = Job(1, "FULL")
    want = job.save(THEIRS, "save").weights
    job.model = small_net()
    job.plugin.sync_module_states = True
    assert (job.load_model(OURS, "save") is None) == (dist.get_rank() != 0)
    job.plugin.sync_module_states = False
    if dist.get_rank() == 0:
        assert_same_tensors(job.model.state_dict(), want)
        job.load_model(OURS, "save")
    else:
        with pytest.raises(ValueError, match="sync_module_states"):
            job.load_model(OURS, "save")


def lora_net(**options):
    import peft

    config = peft.LoraConfig(r=3, target_modules=["up", "down"], init_lora_weights=False, **options)
    return peft.get_peft_model(small_net(), config)


lora_with_whole_module = partial(lora_net, modules_to_save=["norm"])


def only_the_adapter_is_saved_and_loaded(version, kind, pairs, **options):
    job = Job(version, kind, lora_net, **options).trained()
    # Under FSDP2, FULL has all that is not a frozen parameter.
    buffers = dict(job.model.named_buffers()) if (version, kind) == (2, "FULL") else {}
    weights = live_weights(job.model)
    adapter = {name: one for name, one in weights.items() if "lora_" in name or name in buffers}
    for number, (saver, loader) in enumerate(pairs):
        saver, loader = SIDES[saver], SIDES[loader]
        job.save_model(saver, f"save{number}", adapter_only=True)
        other = Job(version, kind, lora_net, **options)
        base = live_weights(other.model)
        other.load_model(loader, f"save{number}", adapter_only=True)
        assert_same_tensors(live_weights(other.model), base | adapter)
    if kind == "FULL":
        files = (read_file(f"save{number}/pytorch_model_fsdp.bin") for number in (0, 1))
        assert_same_tensors(*files)
    job.save_optimizer(OURS, "state")
    other.load_optimizer(OURS, "state")
    assert_same_tensors(other.snapshot().slots, job.snapshot().slots)


def an_adapter_loads_under_either_of_its_names():
    for saver, loader in [(2, 1), (1, 2)]:
        options = {1: ORIGINAL, 2: {}}
        job = Job(saver, "FULL", lora_with_whole_module, **options[saver]).trained()
        job.save_model(OURS, f"save{saver}", adapter_only=True)
        trained = {name: one for name, one in live_weights(job.model).items() if "default" in name}
        other = Job(loader, "SHARDED", lora_with_whole_module, **options[loader])
        other.load_model(OURS, f"save{saver}", adapter_only=True)
        loaded = live_weights(other.model)
        assert_same_tensors({name: loaded[name] for name in trained}, trained)
    # accelerate would leave the rest of the adapter as it is, without a word.
    Job(2, "FULL", lora_net).save_model(OURS, "less", adapter_only=True)
    with pytest.raises(RuntimeError, match=r"norm\.modules_to_save\.default\.bias"):
        Job(2, "FULL", lora_with_whole_module).load_model(OURS, "less", adapter_only=True)


def trains_alone(module, recurse, nonwrapped_numel):
    """As peft wraps for FSDP1: a flat buffer cannot mix frozen and trained weights."""
    return recurse or (isinstance(module, torch.nn.Linear) and module.weight.requires_grad)


SIDES = {"ours": OURS, "theirs": THEIRS}
BOTH_WAYS = [("ours", "theirs"), ("theirs", "ours")]

# Saved by accelerate on 2 ranks, to be loaded on 3 and on 1. The weights are tied.
KEPT = {
    "full": partial(Job, 2, "FULL", tied_net),
    "sharded": partial(Job, 1, "SHARDED", tied_net, **BY_BLOCK),
    "local": partial(Job, 1, "LOCAL", tied_net),
    "local-by-block": partial(Job, 1, "LOCAL", tied_net, **BY_BLOCK),
    "local-original": partial(Job, 1, "LOCAL", tied_net, **BY_BLOCK, **ORIGINAL),
    "per-rank": partial(Job, 2, "SHARDED", tied_net),
}


def save_for_other_worlds():
    for name, new_job in KEPT.items():
        # The other saves can then be made by a release that lacks `use_dcp`.
        side, options = (OURS, {"use_dcp": False}) if name == "per-rank" else (THEIRS, {})
        want = new_job().trained().save(side, f"../{name}", **options)
        if dist.get_rank() == 0:
            torch.save(want, f"../{name}/want.pt")


def every_type_loads(version, kind, **options):
    for name in KEPT:
        want = torch.load(f"../{name}/want.pt", weights_only=False)
        Job(version, kind, tied_net, **options).load(OURS, f"../{name}").assert_is(want)


def a_save_replaces_one_from_more_ranks(kind):
    folder = shutil.copytree(f"../{kind.lower()}", "save")
    want = Job(1, kind).trained().save(OURS, folder)
    Job(1, kind).load(OURS, folder).assert_is(want)


def a_missing_rank_file_is_named():
    folder = shutil.copytree("../local", f"copy{dist.get_rank()}")
    os.remove(f"{folder}/pytorch_model_fsdp_rank1.bin")
    with pytest.raises(Exception, match=r"rank1\.bin"):
        Job(1, "LOCAL", tied_net).load_model(OURS, folder)


def for_both_versions(scenario):
    return partial(scenario, 1, **ORIGINAL), partial(scenario, 2)


ON_TWO = named(
    save_for_other_worlds,
    *(partial(each_side_loads_the_other, *setup, index) for setup in SETUPS for index in (0, 2)),
    indices_keep_saves_apart,
    the_plugins_own_type_is_preferred,
    any_folder_name_and_the_inner_folders_do,
    *for_both_versions(state_comes_and_goes_with_the_checkpoint),
    state_for_part_of_a_flat_buffer_is_refused,
    *for_both_versions(other_optimizers_resume),
    partial(wrappers_in_the_names_do_not_matter, 1, "SHARDED", **ORIGINAL),
    partial(wrappers_in_the_names_do_not_matter, 1, "LOCAL", **ORIGINAL),
    partial(wrappers_in_the_names_do_not_matter, 2, "FULL"),
    partial(a_model_that_does_not_fit_is_refused_with_every_reason, 1, "FULL"),
    partial(a_model_that_does_not_fit_is_refused_with_every_reason, 2, "SHARDED"),
    *for_both_versions(an_optimizer_that_does_not_fit_is_refused_and_left_alone),
    a_write_that_fails_on_rank_0_raises_everywhere,
    an_unwrapped_model_loads_on_rank_0,
    partial(only_the_adapter_is_saved_and_loaded, 1, "FULL", BOTH_WAYS, **ORIGINAL),
    partial(only_the_adapter_is_saved_and_loaded, 1, "SHARDED", BOTH_WAYS, **ORIGINAL),
    partial(only_the_adapter_is_saved_and_loaded, 2, "SHARDED", BOTH_WAYS),
    # accelerate cannot load these.
    partial(
        only_the_adapter_is_saved_and_loaded,
        1,
        "LOCAL",
        [("ours", "ours"), ("theirs", "ours")],
        auto_wrap_policy=trains_alone,
    ),
    an_adapter_loads_under_either_of_its_names,
    use_dcp_chooses_between_two_saves_in_a_folder,
    an_optimizer_with_a_scaler_is_saved_before_its_first_step,
)
ON_TWO_FROM_1_16 = named(
    partial(only_the_adapter_is_saved_and_loaded, 2, "FULL", BOTH_WAYS),
    partial(each_side_loads_the_others_rank_files, 1, "SHARDED", 0),
    partial(each_side_loads_the_others_rank_files, 1, "LOCAL", 2),
    partial(each_side_loads_the_others_rank_files, 2, "SHARDED", 0),
)
# On 3 ranks some shards are empty.
ON_THREE = named(
    *(partial(a_new_optimizer_takes_the_same_next_step, *setup) for setup in SETUPS),
    *(partial(a_new_optimizer_takes_the_same_next_step, *s, **ORIGINAL) for s in SETUPS[:3]),
    partial(every_type_loads, 1, "LOCAL", **BY_BLOCK),
    partial(every_type_loads, 1, "FULL", **ORIGINAL),
    partial(every_type_loads, 2, "SHARDED", **BY_BLOCK),
    a_missing_rank_file_is_named,
)
ON_ONE = named(
    partial(every_type_loads, 1, "SHARDED"),
    partial(every_type_loads, 2, "FULL"),
    partial(a_save_replaces_one_from_more_ranks, "SHARDED"),
    partial(a_save_replaces_one_from_more_ranks, "LOCAL"),
    partial(each_side_loads_the_other, 1, "FULL", 0),
    partial(each_side_loads_the_other, 2, "FULL", 0),
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def two_ranks(root):
    return Outcomes(ON_TWO | (ON_TWO_FROM_1_16 if HAS_1_16 else {}), 2, root)


@pytest.fixture(scope="module")
def three_ranks(root, two_ranks):
    return Outcomes(ON_THREE, 3, root)


@pytest.fixture(scope="module")
def one_rank(root, two_ranks):
    return Outcomes(ON_ONE, 1, root)


@pytest.mark.parametrize("scenario", ON_TWO)
def test_on_two_ranks(two_ranks, scenario):
    two_ranks.check(scenario)


@needs_1_16
@pytest.mark.parametrize("scenario", ON_TWO_FROM_1_16)
def test_on_two_ranks_from_accelerate_1_16(two_ranks, scenario):
    two_ranks.check(scenario)


@pytest.mark.parametrize("scenario", ON_THREE)
def test_on_three_ranks(three_ranks, scenario):
    three_ranks.check(scenario)


@pytest.mark.parametrize("scenario", ON_ONE)
def test_on_one_rank(one_rank, scenario):
    one_rank.check(scenario)
