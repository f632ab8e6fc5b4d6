"""Makes an optimizer create the state that it would otherwise create at its first step."""

import contextlib
from collections.abc import Iterator

import torch
from torch.optim import Optimizer


@contextlib.contextmanager
def with_all_slots(optimizer: Optimizer) -> Iterator[None]:
    """Gives each trainable parameter its state, and takes the new state away if the block fails.

    torch's own way does nothing once any parameter has state or a gradient.
    """
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    # Under FSDP1 a rank has no state for a parameter of which it holds nothing.
    lacking = [
        one
        for one in parameters
        if one.requires_grad and one.numel() > 0 and not optimizer.state.get(one)
    ]
    try:
        if lacking:
            _step_in_place(optimizer, parameters, lacking)
        yield
    except BaseException:
        for parameter in lacking:
            optimizer.state.pop(parameter, None)
        raise


def _step_in_place(
    optimizer: Optimizer, parameters: list[torch.Tensor], chosen: list[torch.Tensor]
) -> None:
    """Steps only `chosen`, with gradients and learning rates of zero."""
    gradients = [parameter.grad for parameter in parameters]
    rates = [
        (group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None
    ]
    try:
        for parameter in parameters:
            parameter.grad = None
        for parameter in chosen:
            parameter.grad = torch.zeros_like(parameter)
        for group, rate in rates:
            group["lr"] = rate * 0
        optimizer.step()
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        for group, rate in rates:
            group["lr"] = rate
