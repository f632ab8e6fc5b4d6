"""A small training job under accelerate, and a way to run many scenarios in one launch of ranks."""

import contextlib
import copy
import gc
import json
import os
import traceback
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import accelerate.utils
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from packaging.version import Version
from torch.distributed.fsdp import FullyShardedDataParallel

import reshard.compat.accelerate
from checks import TIMEOUT_S, assert_same_tensors
from recipes.answers import live_slots, live_weights, without_wrappers
from recipes.make_accelerate import fsdp_accelerator
from recipes.models import Net
from recipes.ranks import launch
from recipes.training import train

OURS, THEIRS = reshard.compat.accelerate, accelerate.utils

HAS_1_16 = Version(accelerate.__version__) >= Version("1.16")
needs_1_16 = pytest.mark.skipif(
    not HAS_1_16, reason="accelerate 1.13 has no use_dcp, and cannot load a FULL adapter in FSDP2"
)

BY_BLOCK = {
    "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
    "transformer_cls_names_to_wrap": ["Block"],
}
small_net = partial(Net, depth=1, buffers=True)


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


@contextlib.contextmanager
def peft_seeing_through_fsdp1(model, kind):
    """Shows peft the model's own names. Otherwise peft 0.22 loads nothing, and says nothing.

    It looks for its prefix in `named_parameters`, where FSDP1's wrapper comes first. And it takes
    the live names from `state_dict`, which under FULL is empty except on rank 0. That also makes
    it fail to save `modules_to_save`.
    """
    parameters = [(without_wrappers(name), one) for name, one in model.named_parameters()]
    with FullyShardedDataParallel.state_dict_type(model, kind):
        state = model.state_dict()
    with (
        mock.patch.object(model, "named_parameters", lambda: iter(parameters)),
        mock.patch.object(model, "state_dict", state.copy),
    ):
        yield


@dataclass
class Snapshot:
    weights: dict
    slots: dict
    steps: set
    settings: list


class Job:
    """Each job starts from weights of its own, so no load passes by doing nothing."""

    count = 0

    def __init__(self, version, kind, new_model=small_net, new_optimizer=adamw, **plugin_options):
        AcceleratorState._reset_state()
        self.accelerator = fsdp_accelerator(version, kind, **plugin_options)
        self.plugin = self.accelerator.state.fsdp_plugin
        Job.count += 1
        torch.manual_seed(Job.count + 1000 * dist.get_world_size())
        model = new_model()
        self.random_batch = model.random_batch
        if version == 1:
            self.model = self.accelerator.prepare(model)
            self.optimizer = self.accelerator.prepare(new_optimizer(self.model.parameters()))
        else:
            optimizer = new_optimizer(model.parameters())
            self.model, self.optimizer = self.accelerator.prepare(model, optimizer)

    def trained(self, steps=2):
        train(self.model, self.optimizer, self.random_batch, steps)
        # As a scheduler does: it changes one setting and adds another.
        for group in self.optimizer.param_groups:
            group.update(lr=group["lr"] / (steps + 1), initial_lr=group["lr"])
        return self

    def save_model(self, side, folder, *args, **options):
        is_full = self.plugin.state_dict_type.name == "FULL_STATE_DICT"
        with self._mended(side, **options) if is_full else contextlib.nullcontext():
            return side.save_fsdp_model(
                self.plugin, self.accelerator, self.model, folder, *args, **options
            )

    def load_model(self, side, folder, *args, **options):
        with self._mended(side, **options):
            return side.load_fsdp_model(
                self.plugin, self.accelerator, self.model, folder, *args, **options
            )

    def save_optimizer(self, side, folder, *args, **options):
        return side.save_fsdp_optimizer(
            self.plugin, self.accelerator, self.optimizer, self.model, folder, *args, **options
        )

    def load_optimizer(self, side, folder, *args, **options):
        with self._mended(side, **options):
            return side.load_fsdp_optimizer(
                self.plugin, self.accelerator, self.optimizer, self.model, folder, *args, **options
            )

    def _mended(self, side, adapter_only=False, use_dcp=True):
        """Under FSDP1 there are saves of its own that accelerate cannot load as it stands."""
        if side is OURS or self.plugin.fsdp_version == 2:
            return contextlib.nullcontext()
        if adapter_only:
            return peft_seeing_through_fsdp1(self.model, self.plugin.state_dict_type)
        if use_dcp and self.plugin.state_dict_type.name != "LOCAL_STATE_DICT":
            return contextlib.nullcontext()
        load = torch.load
        return mock.patch("torch.load", lambda file, **_: load(file, weights_only=False))

    def save(self, side, folder, index=0, **options):
        assert self.save_model(side, folder, index, **options) is None
        assert self.save_optimizer(side, folder, index, **options) is None
        dist.barrier()
        return self.snapshot()

    def load(self, side, folder, index=0, **options):
        result = self.load_model(side, folder, index, **options)
        assert (result.missing_keys, result.unexpected_keys) == ([], [])
        assert self.load_optimizer(side, folder, index, **options) is None
        if side is THEIRS:
            # torch makes lists of tuples when it broadcasts a FULL optimizer for FSDP2.
            for group in self.optimizer.param_groups:
                group["betas"] = tuple(group["betas"])
        return self

    def snapshot(self):
        optimizer = self.optimizer.optimizer
        steps = [None] * dist.get_world_size()
        own = {float(slots["step"]) for slots in optimizer.state.values() if "step" in slots}
        dist.all_gather_object(steps, own)
        settings = [
            {name: copy.deepcopy(value) for name, value in group.items() if name != "params"}
            for group in optimizer.param_groups
        ]
        slots = live_slots(self.model, optimizer)
        return Snapshot(live_weights(self.model), slots, set().union(*steps), settings)

    def assert_is(self, want):
        got = self.snapshot()
        assert_same_tensors(got.weights | got.slots, want.weights | want.slots)
        assert got.steps == want.steps, (got.steps, want.steps)
        assert got.settings == want.settings, (got.settings, want.settings)


def named(*scenarios):
    """Names each scenario after its function and its arguments."""

    def name(scenario):
        args = [arg for arg in scenario.args if isinstance(arg, int | str)]
        options = [
            option for option in scenario.keywords if option != "transformer_cls_names_to_wrap"
        ]
        return "-".join(map(str, [scenario.func.__name__, *args, *options]))

    return {name(scenario): scenario for scenario in map(partial, scenarios)}


def _run_all(scenarios, root):
    for number, (name, scenario) in enumerate(scenarios.items()):
        folder = Path(root, f"{dist.get_world_size()}-{number}")
        folder.mkdir(exist_ok=True)
        os.chdir(folder)
        # Preparing a model collects garbage, which takes long among torch's own objects.
        gc.freeze()
        try:
            scenario()
            failure = ""
        except BaseException:  # torch's CheckpointException is no Exception.
            failure = traceback.format_exc()
        Path(f"outcome-{dist.get_rank()}.json").write_text(json.dumps([name, failure]))
        dist.barrier()


class Outcomes:
    """Runs the scenarios in order, each in a folder of its own below `root`."""

    def __init__(self, scenarios, world, root):
        self._world, self._crash = world, ""
        try:
            launch(_run_all, world, timeout_s=TIMEOUT_S, scenarios=scenarios, root=root)
        except Exception:
            self._crash = traceback.format_exc()
        self._outcomes = [
            json.loads(file.read_text()) for file in root.glob(f"{world}-*/outcome-*.json")
        ]

    def check(self, scenario):
        ranks = [failure for name, failure in self._outcomes if name == scenario]
        if any(ranks) or len(ranks) != self._world:
            pytest.fail(next(filter(None, ranks), self._crash), pytrace=False)
