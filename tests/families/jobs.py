"""What the tests of families tell reshard and Megatron."""

import os
import random
import re
from pathlib import Path

import torch

from families.models import TOKENS

FORMS = {"megatron": "torch", "megatron-dist": "torch_dist"}
LOGITS, TRAIN = ("logits",), ("train",)
# A larger epsilon keeps Adam from blowing up the rounding errors of tiny gradients.
_TRAINING = """--adam-eps 1e-4 --lr-decay-style constant --use-checkpoint-opt_param-scheduler
    --moe-token-dispatcher-type alltoall --moe-router-load-balancing-type none --clip-grad 0"""


def sample_of(cases, size):
    """All of the cases under `make families`, and otherwise a seeded sample."""
    is_whole = os.environ.get("RESHARD_FAMILIES") == "all"
    return list(cases) if is_whole else random.Random(14).sample(list(cases), size)


def import_model(reshard, source, out, to, layout, names="te", *options):
    """Returns the flags that reshard says Megatron loads the result with."""
    # Padding takes part in the loss, so all degrees must lead to the same.
    degrees = [*layout.reshard_options(), "--vocab-multiple", 8]
    run = reshard(
        "convert", source, out, "--to", to, "--names", names, *degrees, "--verify", *options
    )
    return re.search(r"Megatron 0.21 loads it with: (.*)", run.stderr)[1]


def for_layout(flags, layout, to):
    """Takes the degrees out of such flags, since the harness adds those of `layout`."""
    degrees = r"\S*parallel-size|num-layers-per-virtual-pipeline-stage"
    flags = re.sub(rf"--({degrees}|ckpt-format) \S+", "", flags)
    if found := re.search(r"--hybrid-layer-pattern[ =]'?([^'/ ]+)([^' ]*)'?", flags):
        letters = found[1].replace("|", "")
        size = len(letters) // layout.pp // layout.vpp
        stages = "|".join(letters[i : i + size] for i in range(0, len(letters), size))
        flags = flags.replace(found[0], f"'--hybrid-layer-pattern={stages}{found[2]}'")
    return f"{flags} --ckpt-format {FORMS[to]}"


def run_job(megatron, flags, layout, custom, *actions):
    """Folders in `actions` are relative to the test's own."""
    actions = [(a[0], str(Path(a[1]).resolve()), *a[2:]) if a[1:] else a for a in actions]
    if "hybrid-layer-pattern" in flags or "per-virtual-pipeline-stage" in flags:
        layout = type(layout)(**vars(layout) | {"vpp": 1})
    logits = megatron.run(f"{_TRAINING} {flags}", layout, custom, actions, TOKENS)
    return [torch.from_numpy(one) for one in logits]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-4)


def assert_same_step(got, want, before):
    """A step with a new optimizer, or with any state out of place, misses by far more."""
    assert (got - want).abs().max() < 0.002 * (want - before).abs().max()
