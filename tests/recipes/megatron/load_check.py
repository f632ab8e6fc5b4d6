"""Loads a checkpoint with Megatron's own loader, and compares its logits with those of a case.

The model has the local layers, so a checkpoint in the torch format needs their names.
"""

from recipes.megatron import harness

# isort: split
import argparse
import json
import pickle
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core.optimizer.distrib_optimizer import DistributedOptimizer
from safetensors.numpy import load_file

from recipes.megatron.answers import live_optimizer, names_of
from recipes.megatron.layout import Layout

TOLERANCE = 1e-4


def _skip_step_in_buffers():
    """Megatron looks there for every key of the state, and only torch's Adam has a `step`."""
    restore = DistributedOptimizer._set_main_param_and_optimizer_states

    def patched(optimizer, parameter, slots):
        restore(optimizer, parameter, {"step": None} | slots)

    DistributedOptimizer._set_main_param_and_optimizer_states = patched


def _unshare_steps(optimizer):
    """Megatron restores one counter for all parameters, and torch's Adam adds to it for each."""
    for link in getattr(optimizer, "chained_optimizers", [optimizer]):
        for state in link.optimizer.state.values():
            state["step"] = state["step"].clone()


def resume(checkpoint, model, optimizer, scheduler):
    """Loads a run with its optimizer. Returns its iteration, and its scheduler's samples."""
    _skip_step_in_buffers()
    # torch's Adam has nothing to load into before its first step.
    harness.train(model, optimizer, scheduler, steps=1)
    scheduler.num_steps = 0  # Loading adds to it.
    iteration = harness.load_checkpoint(checkpoint, model, optimizer, scheduler)
    _unshare_steps(optimizer)
    return iteration, scheduler.num_steps


def _resume(checkpoint):
    model, optimizer, scheduler = harness.build_for_training()
    iteration, scheduled_samples = resume(checkpoint, model, optimizer, scheduler)
    names = names_of(model)
    master, slots, steps = live_optimizer(optimizer, names)
    harness.train(model, optimizer, scheduler, steps=1)
    return {
        "iteration": iteration,
        "consumed_samples": harness.counters().consumed_train_samples,
        "scheduled_samples": scheduled_samples,
        "master": {name: tensor.numpy() for name, tensor in master.items()},
        "optimizer": {name: tensor.numpy() for name, tensor in slots.items()},
        "steps": steps,
        "steps_after_one_more": live_optimizer(optimizer, names)[2],
    }


def _logits(args, checkpoint, tokens):
    chunks = harness.build_in_float32()
    names = names_of(chunks)
    # When a strict load fails, Megatron loads what it can and goes on.
    for parameter in names:
        parameter.data.fill_(torch.nan)
    harness.load_checkpoint(checkpoint, chunks)
    untouched = [name for parameter, name in names.items() if parameter.isnan().any()]
    assert not untouched, f"Megatron did not load {untouched}"
    return harness.logits_of(chunks, torch.tensor(tokens))[..., : args.vocab_size].numpy()


def _load_on_rank(checkpoint, flags, layout, tokens, resumes, result_file):
    form = "torch_dist" if any(Path(checkpoint).glob("*/metadata.json")) else "torch"
    flags += f" --ckpt-format {form} --no-load-rng --use-checkpoint-opt_param-scheduler"
    args = harness.start(flags, layout)
    result = _resume(checkpoint) if resumes else {}
    result["logits"] = _logits(args, checkpoint, tokens)
    if dist.get_rank() == 0:
        result_file.write_bytes(pickle.dumps(result))


def load(checkpoint, flags, layout, tokens, resume=False):
    """The `logits` for a list of token lists, and with `resume` what the optimizer loaded.

    Results are NumPy arrays: this process forks again, so it must not compute with torch.
    """
    with tempfile.TemporaryDirectory() as scratch:
        result_file = Path(scratch, "result")
        job = {"checkpoint": str(checkpoint), "flags": flags, "layout": layout, "tokens": tokens}
        harness.launch(_load_on_rank, layout.world, **job, resumes=resume, result_file=result_file)
        return pickle.loads(result_file.read_bytes())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder with the tracker file")
    parser.add_argument("case", type=Path, help="gives the model's flags and the right logits")
    for degree in ("tp", "pp", "vpp", "ep", "etp", "dp"):
        parser.add_argument(f"--{degree}", type=int, default=argparse.SUPPRESS)
    degrees = vars(parser.parse_args())
    checkpoint, case = degrees.pop("checkpoint"), degrees.pop("case")
    flags = json.loads((case / "case.json").read_text())["megatron_flags"]
    flags = flags.replace("--use-legacy-models", "")
    probe = load_file(case / "expected" / "logits.safetensors")
    got = load(checkpoint, flags, Layout(**degrees), probe["tokens"].tolist())["logits"]
    error = abs(got - probe["logits"][..., : got.shape[-1]]).max()
    print(f"the logits differ by at most {error:.1e}")
    sys.exit(0 if error < TOLERANCE else 1)


if __name__ == "__main__":
    main()
