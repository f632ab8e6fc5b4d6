"""Asks the real DeepSpeed whether a converted case resumes exactly.

It unpickles the files, so use it only on your own.
"""

import argparse
from pathlib import Path

import torch
from safetensors.torch import load_file

from checks import assert_same_tensors
from recipes.zero.answers import inner_optimizer, live_state
from recipes.zero.engine import build_engine, train_step
from recipes.zero.launcher import fork_ranks
from recipes.zero.runs import run_of

# No case was trained from this seed, so whatever is not loaded shows.
OTHER_SEED = 1000


def assert_state_is_the_cases(engine, run, case, with_optimizer=True):
    state = live_state(engine, run, with_optimizer)
    assert len(state) == (3 if with_optimizer else 1)
    for part, tensors in state.items():
        answer = Path(case, "expected", f"{part}.safetensors")
        if part == "master" and run.dtype == "fp32" and not answer.exists():
            answer = answer.with_stem("model")
        want = load_file(answer)
        if part == "model" and run.float32 and run.stage < 3:
            want = {name: tensor.to(tensors[name].dtype) for name, tensor in want.items()}
        assert_same_tensors(tensors, want)


def _decays(engine):
    return [group["weight_decay"] for group in inner_optimizer(engine).param_groups]


def check(checkpoint, case, run, with_optimizer=True, save_to=None):
    """Runs on each rank of `run`. With `save_to`, the engine saves what it has just loaded."""
    engine = build_engine(run, OTHER_SEED)
    decays, steps = _decays(engine), run.saves[-1]
    path, client_state = engine.load_checkpoint(
        str(checkpoint), load_optimizer_states=with_optimizer, load_module_strict=run.saves_frozen
    )
    assert path, "the engine found no checkpoint"
    assert_state_is_the_cases(engine, run, case, with_optimizer)
    if with_optimizer:
        assert engine.global_steps == steps
        # Some optimizers take a step without gradients, to allocate their state.
        inner = inner_optimizer(engine)
        counters = inner.param_groups if run.counts_in_group else inner.state.values()
        counts = {int(counter["step"]) for counter in counters}
        assert counts in ({steps}, {steps + 1}), counts
        assert _decays(engine) == decays
        assert {key: client_state.get(key) for key in run.client_state} == run.client_state
        if engine.lr_scheduler:
            assert engine.lr_scheduler.last_batch_iteration == steps - 1
    if save_to:
        engine.save_checkpoint(str(save_to), client_state=run.client_state)
    steps = engine.global_steps
    assert torch.isfinite(train_step(engine, run))
    assert engine.global_steps == steps + 1
    # Weights that were loaded beside a stale master copy would jump back now.
    before = load_file(Path(case, "expected", "model.safetensors"))
    for name, tensor in live_state(engine, run, with_optimizer=False)["model"].items():
        if name != "running":
            torch.testing.assert_close(
                tensor, before[name], atol=0.05, rtol=0.02, check_dtype=False, msg=name
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="the folder that has `latest`")
    parser.add_argument("case", type=Path, help="the case that it was made from")
    for option in ("--dp", "--tp", "--pp", "--stage"):
        parser.add_argument(option, type=int, default=argparse.SUPPRESS, help="default: the case's")
    changes = vars(parser.parse_args())
    checkpoint, case = changes.pop("checkpoint"), changes.pop("case").resolve()
    run = run_of(case.name).changed(**changes)
    fork_ranks(check, run.world, checkpoint=checkpoint, case=case, run=run)
    print("it resumed exactly, and took another step")


if __name__ == "__main__":
    main()
