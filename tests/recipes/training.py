"""A few training steps, so that no weight or optimizer slot keeps its initial value."""

import torch
import torch.distributed as dist

from recipes.models import Net


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train(model, optimizer, random_batch, steps=3, data_rank=None):
    """Ranks with the same `data_rank` see the same batches. It defaults to the global rank."""
    if data_rank is None:
        data_rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(torch.initial_seed() + 1 + data_rank)
    for _ in range(steps):
        optimizer.zero_grad()
        output = model(random_batch())
        logits = getattr(output, "logits", output).float()
        (logits - torch.randn(logits.shape)).square().mean().backward()
        optimizer.step()
    optimizer.zero_grad()


def trained_net(dtype=torch.float32, **net):
    """A whole `Net(**net)`, the same on every rank, and its AdamW."""
    model = Net(**net).to(dtype)
    optimizer = adamw(model)
    train(model, optimizer, model.random_batch, data_rank=0)
    return model, optimizer
