"""A DeepSpeed job for a model of transformers, with the batches of Megatron's harness."""

from recipes.zero.shims import deepspeed

# isort: split
import torch
import torch.distributed as dist

from families import models


def run(base, stage, folder, load=None, steps=1):
    """Takes its steps. Saves the run in `folder`, with the logits before and after the last."""
    live = models.load(base)
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.0,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 9999,
            "allgather_bucket_size": 10_000,
        },
    }
    adam = torch.optim.AdamW(live.parameters(), lr=0.01, eps=1e-4, weight_decay=0)
    engine = deepspeed.initialize(model=live, optimizer=adam, config=config)[0]
    if load:
        engine.load_checkpoint(load)
    for _ in range(steps):
        before = models.logits_of(engine)
        engine.save_checkpoint(folder)
        generator = torch.Generator().manual_seed(engine.global_steps)
        for _ in range(2):
            tokens, labels = torch.randint(live.config.vocab_size, (2, 2, 8), generator=generator)
            logits = engine(tokens, use_cache=False).logits
            engine.backward(
                torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
            )
            engine.step()
    after = models.logits_of(engine)
    if dist.get_rank() == 0:
        torch.save((before, after), folder / "logits.pt")
