"""Stands in for the optimizers that run only on a GPU."""

from collections.abc import Iterable
from typing import Any

import torch


class GroupStepAdam(torch.optim.Optimizer):
    """AdamW with the saved state of apex's and Transformer Engine's FusedAdam.

    It counts in the group and needs `bias_correction` there. Like them, it silently starts at 1 if
    a loaded group has no step.
    """

    def __init__(self, groups: Iterable[Any], lr: float = 1e-3) -> None:
        defaults = {"bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
        super().__init__(groups, defaults | {"lr": lr, "weight_decay": 0.01})

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            trained = [parameter for parameter in group["params"] if parameter.grad is not None]
            if trained:
                group["step"] = group.get("step", 0) + 1
            for parameter in trained:
                self._update(parameter, group)

    def _update(self, parameter: torch.Tensor, group: dict[str, Any]) -> None:
        state, gradient = self.state[parameter], parameter.grad
        averages = []
        for slot, beta, value in zip(
            ("exp_avg", "exp_avg_sq"), group["betas"], (gradient, gradient**2), strict=True
        ):
            moment = state.setdefault(slot, torch.zeros_like(parameter)).lerp_(value, 1 - beta)
            averages.append(moment / (1 - beta ** group["step"] if group["bias_correction"] else 1))
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.addcdiv_(averages[0], averages[1].sqrt() + group["eps"], value=-group["lr"])
