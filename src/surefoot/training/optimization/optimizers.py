"""Builds the optimizer and the learning rate schedule of a recipe (the training settings)."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from surefoot.config.schema import Recipe

WARMUP_FRACTION = 0.1  # The fraction of the steps over which the linear schedule increases.
NESTEROV_MOMENTUM = 0.9


def build_optimizer(parameters: Iterable[Any], recipe: Recipe, fused: bool) -> Optimizer:
    """Return AdamW, SGD, or SGD with Nesterov momentum.

    Args:
        parameters: The parameters, or parameter groups, to optimize.
        recipe: Sets the optimizer, the learning rate and the weight decay.
        fused: Whether to use torch's fused implementation.
    """
    if recipe.optimizer == "adam":
        return AdamW(
            parameters, recipe.learning_rate, weight_decay=recipe.weight_decay, fused=fused
        )
    uses_nesterov = recipe.optimizer == "nesterov"
    return SGD(
        parameters,
        recipe.learning_rate,
        momentum=NESTEROV_MOMENTUM if uses_nesterov else 0.0,
        weight_decay=recipe.weight_decay,
        nesterov=uses_nesterov,
        fused=fused,
    )


def build_scheduler(optimizer: Optimizer, recipe: Recipe, step_count: int) -> LambdaLR:
    """Return the learning rate scheduler, which must be stepped after each optimizer step.

    Args:
        optimizer: The optimizer to schedule.
        recipe: Sets the schedule and the number of warm-up steps.
        step_count: The total number of optimizer steps in the fit.
    """
    compute_factor = partial(
        compute_lr_factor, recipe.schedule, max(step_count, 1), warmup_steps=recipe.warm_up_steps
    )
    return LambdaLR(optimizer, compute_factor)


def compute_lr_factor(schedule: str, step_count: int, step: int, warmup_steps: int = 0) -> float:
    """Return the learning rate at `step`, as a fraction of the recipe's learning rate.

    Args:
        schedule: "constant", "cosine", or "linear", which increases over the first
            `WARMUP_FRACTION` of the steps and then decreases to 0.
        step_count: The total number of optimizer steps.
        step: The index of the step, from 0.
        warmup_steps: The length of a linear warm-up by which the schedule is multiplied.
    """
    if step < warmup_steps:
        return compute_lr_factor(schedule, step_count, step) * (step + 1) / warmup_steps
    step = min(step, step_count)
    if schedule == "linear":
        warmup_factor = (step + 1) / (WARMUP_FRACTION * step_count)
        decay_factor = (step_count - step) / ((1 - WARMUP_FRACTION) * step_count)
        return min(warmup_factor, decay_factor, 1)
    if schedule == "cosine":
        return (1 + math.cos(math.pi * step / step_count)) / 2
    return 1.0
