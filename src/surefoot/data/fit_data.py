"""The LightningDataModule for one call of `Trainer.fit`, which serves preprocessed rows.

That call trains a stack: ensemble members (networks) that train together, each on its own fold.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor

from surefoot.config.schema import Recipe
from surefoot.data.augmentation import Augmentation
from surefoot.data.batches import (
    Batch,
    FixedStepBatches,
    FusedEpoch,
    MemberBatches,
    ShuffledBatches,
)
from surefoot.data.splits import Fold
from surefoot.hashing import derive_seed
from surefoot.introspection.batches import parse_tensor_pair

VALIDATION_BATCH_SIZE = 1024
# The limits of `batch_size="auto"`, which is 2√N for a large data set of N training rows.
MIN_AUTO_BATCH_SIZE = 32
MAX_AUTO_BATCH_SIZE = 512
# A small data set gets up to this batch size, as long as a pass has MIN_STEPS_PER_PASS steps.
PREFERRED_BATCH_SIZE = 128
MIN_STEPS_PER_PASS = 8
MIN_AUTO_EPOCH_STEPS = 25  # The lower limit of `epoch_steps="auto"`, which is 2∛N.


@dataclass
class LoaderBatches:
    """Wraps a user's DataLoader for a one-member stack, so that the loader's augmentation runs.

    Attributes:
        loader: Yields inputs and targets.
        encode: Converts the loader's targets to the encoding that the loss expects.
    """

    loader: Any
    encode: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.loader)

    def freeze(self, seed: int) -> Self:
        """Store one pass over the loader.

        Args:
            seed: The seed of the loader's shuffling and augmentation.

        Returns:
            Batches that repeat that pass in every epoch.
        """
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return type(self)(list(self.loader), self.encode)

    def assign_rank(self, device: torch.device, rank: int, world_size: int) -> Self:
        """Set the device and the shard of each batch for this process. Call it before iterating.

        Args:
            device: The device of the batches.
            rank: The index of this process. It gets every `world_size`-th row, and at least one.
            world_size: The number of processes.

        Returns:
            This object.
        """
        self.device = device
        self.rank = rank
        self.world_size = world_size
        return self

    def __iter__(self) -> Iterator[Batch]:
        for x, y in map(parse_tensor_pair, self.loader):
            rank_slice = slice(min(self.rank, len(x) - 1), None, self.world_size)
            x = x[rank_slice].to(self.device)
            y = self.encode(y[rank_slice]).to(self.device)
            weights = torch.full((1, len(x)), 1 / len(x), device=self.device)
            yield Batch(x[None], y[None], weights)


@dataclass(eq=False)
class StackDataModule(pl.LightningDataModule):
    """Provides each member of a stack with batches of its fold.

    Attributes:
        inputs: The inputs of all rows: a tensor, or `ImageFiles` to stream.
        targets: The targets of all rows, in the encoding that the loss expects.
        folds: The training and validation indices of each member.
        batch_size: The number of training rows per member and step.
        seed: The seed of the row order and the augmentation.
        augment: The image augmentation, or None.
        weights: The sample weights of all rows, or None for equal weights.
        loader: If provided, the training batches come from it, and not from `folds`.
        epoch_steps: The number of steps in an epoch. None makes an epoch one pass over the rows.
        validation_batch_size: The number of validation rows per member and step.
        fuses_epochs: Whether the training loader yields a whole epoch as one item, which avoids
            Lightning's overhead per step.
    """

    inputs: Any
    targets: Tensor
    folds: Sequence[Fold]
    batch_size: int
    seed: int
    augment: Augmentation | None = None
    weights: np.ndarray | None = None
    loader: LoaderBatches | None = None
    epoch_steps: int | None = None
    validation_batch_size: int = VALIDATION_BATCH_SIZE
    fuses_epochs: bool = False

    def __post_init__(self) -> None:
        super().__init__()

    @property
    def has_validation(self) -> list[bool]:
        """For each member, whether it has validation rows."""
        return [len(fold.validation) > 0 for fold in self.folds]

    @property
    def steps_per_epoch(self) -> int:
        """The number of optimizer steps in an epoch."""
        if self.loader:
            return len(self.loader)
        max_row_count = max(len(fold.train) for fold in self.folds)
        return self.epoch_steps or math.ceil(max_row_count / self.batch_size)

    @override
    def setup(self, stage: str) -> None:
        """Move all rows to the training device."""
        assert self.trainer is not None
        self._device = self.trainer.strategy.root_device
        self._device_inputs = self.inputs.to(self._device)
        self._device_targets = self.targets.to(self._device)

    @override
    def train_dataloader(self) -> MemberBatches | LoaderBatches | FusedEpoch:
        trainer = self.trainer
        assert trainer is not None
        # Lightning turns off shuffling for `overfit_batches`, but only in a DataLoader.
        is_overfitting = bool(trainer.overfit_batches)  # type: ignore[attr-defined]
        if self.loader:
            loader = self.loader.freeze(self.seed) if is_overfitting else self.loader
            return loader.assign_rank(self._device, trainer.global_rank, trainer.world_size)

        def get_epoch() -> int:
            return 0 if is_overfitting else trainer.current_epoch

        member_indices = [fold.train for fold in self.folds]
        arguments = (
            self._device_inputs,
            self._device_targets,
            member_indices,
            self.batch_size,
            self.weights,
        )
        batches: MemberBatches
        if self.epoch_steps:
            batches = FixedStepBatches(
                *arguments,
                epoch=get_epoch,
                step_count=self.epoch_steps,
                seed=self.seed,
                rank=trainer.global_rank,
                world_size=trainer.world_size,
            )
        else:
            batches = ShuffledBatches(
                *arguments,
                epoch_seed=lambda: derive_seed(self.seed, "order", get_epoch()),
                augment=self.augment,
                rank=trainer.global_rank,
                world_size=trainer.world_size,
            )
        return FusedEpoch(batches) if self.fuses_epochs else batches

    @override
    def val_dataloader(self) -> MemberBatches | list[MemberBatches]:
        # `fast_dev_run` and `overfit_batches` call this even if there are no validation rows.
        if not any(self.has_validation):
            return []
        # Every process scores all rows, so each row counts once and all select the same checkpoint.
        return MemberBatches(
            self._device_inputs,
            self._device_targets,
            [fold.validation for fold in self.folds],
            self.validation_batch_size,
            self.weights,
        )

    @override
    def transfer_batch_to_device(self, batch: Any, device: torch.device, index: int) -> Any:
        return batch  # It is on the device already.


def resolve_batching(recipe: Recipe, row_count: int) -> tuple[int, int | None]:
    """Resolve the "auto" values of `recipe.batch_size` and `recipe.epoch_steps`.

    Args:
        recipe: The training hyperparameters.
        row_count: The number of training rows.

    Returns:
        The batch size, and the number of steps in an epoch (None for one pass over the rows).
    """
    small_data_size = min(row_count // MIN_STEPS_PER_PASS, PREFERRED_BATCH_SIZE)
    large_data_size = min(int(2 * row_count**0.5), MAX_AUTO_BATCH_SIZE)
    auto_batch_size = min(row_count, max(MIN_AUTO_BATCH_SIZE, small_data_size, large_data_size))
    auto_epoch_steps = max(MIN_AUTO_EPOCH_STEPS, int(2 * row_count ** (1 / 3)))
    return (
        auto_batch_size if recipe.batch_size == "auto" else recipe.batch_size,
        auto_epoch_steps if recipe.epoch_steps == "auto" else recipe.epoch_steps,
    )
