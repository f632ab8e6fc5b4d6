"""What the ranks run where a test needs transformers or peft."""

import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import TrainerCallback

from recipes.zero.answers import live_state
from recipes.zero.engine import build_engine, build_trainer, train_step
from recipes.zero.models import causal_lm
from recipes.zero.resume_check import OTHER_SEED, assert_state_is_the_cases


def resume_trainer(folder, case, run):
    trainer = build_trainer(run, folder, steps=4, seed=OTHER_SEED)
    checked_at = []

    class Check(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            assert_state_is_the_cases(trainer.model_wrapped, run, case)
            assert trainer.lr_scheduler.last_epoch == state.global_step
            checked_at.append(state.global_step)

    trainer.add_callback(Check())
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
    assert checked_at == [3]


def train_lora(folder, run):
    config = LoraConfig(r=3, target_modules=["q_proj", "v_proj"])
    engine = build_engine(run, model=get_peft_model(causal_lm(run), config))
    for _ in range(2):
        train_step(engine, run)
    engine.save_checkpoint(str(folder / "run"), exclude_frozen_parameters=True)
    weights = live_state(engine, run, with_optimizer=False)["model"]
    if dist.get_rank() == 0:
        config.save_pretrained(folder / "config")
        save_file({n: t for n, t in weights.items() if "lora_" in n}, folder / "live.safetensors")
