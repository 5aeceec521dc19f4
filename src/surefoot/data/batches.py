"""Batches for M ensemble members (networks) that train together, each on its own rows.

Batches are sliced from tensors on the device, or decoded from image files.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, override

import numpy as np
import torch
from torch import Tensor

from surefoot.data.augmentation import Augmentation
from surefoot.data.streaming import FileBatches
from surefoot.hashing import derive_seed
from surefoot.preprocessing.images import ImageFiles, Images


class Batch(NamedTuple):
    """B rows for each of M members.

    Attributes:
        inputs: `[M, B, ...]`.
        targets: `[M, B]`.
        weights: The loss weights, `[M, B]`. Each member's weights sum to 1 per batch, on average
            over an epoch. Padding rows have a weight of 0.
    """

    inputs: Tensor
    targets: Tensor
    weights: Tensor


class MemberBatches:
    """Yields each member's rows once per iteration, without shuffling.

    Members may have different numbers of rows. All are padded with zero-weight rows to one length,
    a multiple of the batch size, so that every batch has the same shape.

    Args:
        inputs: The inputs of all rows: a tensor on the device, or image files.
        targets: The targets of all rows, on the device.
        member_indices: The row indices of each member.
        batch_size: The maximum batch size. It is reduced to minimize the padding.
        row_weights: The sample weights of all rows, or None for equal weights.
    """

    def __init__(
        self,
        inputs: Images,
        targets: Tensor,
        member_indices: Sequence[np.ndarray],
        batch_size: int,
        row_weights: np.ndarray | None = None,
    ) -> None:
        self.inputs = inputs
        self.targets = targets
        longest_indices = max(member_indices, key=len)
        self.step_count = math.ceil(len(longest_indices) / batch_size)
        self.batch_size = math.ceil(len(longest_indices) / self.step_count)
        length = self.step_count * self.batch_size
        # Pad by repetition. A member without rows is padded with another member's.
        nonempty = [indices if len(indices) else longest_indices for indices in member_indices]
        padded_indices = np.stack([np.resize(indices, length) for indices in nonempty])
        row_counts = torch.tensor([[len(indices)] for indices in member_indices])  # [M, 1]
        weights = (torch.arange(length) < row_counts).float()  # [M, length]
        if row_weights is not None:
            weights *= torch.as_tensor(row_weights[padded_indices] / row_weights.max())
        weights = weights / weights.sum(1, keepdim=True).clamp(min=1e-30) * self.step_count
        self.indices = torch.as_tensor(padded_indices, device=targets.device)
        self.weights = weights.to(targets.device)

    def __len__(self) -> int:
        return self.step_count

    def __iter__(self) -> Iterator[Batch]:
        return self._iter_batches(self.inputs, self.indices, self.weights)

    def _iter_batches(
        self, inputs: Images, indices: Tensor, weights: Tensor, rank_slice: slice = slice(None)
    ) -> Iterator[Batch]:
        """Yield `rank_slice` of each batch. `indices` and `weights` are `[M, steps × B]`."""

        def split_by_step(values: Tensor) -> Tensor:
            values = values.unflatten(1, (self.step_count, -1))  # [M, steps, B]
            return values[..., rank_slice].transpose(0, 1).contiguous()  # [steps, M, B]

        indices = split_by_step(indices)
        input_shape = (*indices.shape[1:], *inputs.shape[1:])
        flat_indices = indices.flatten(1)  # [steps, M × B]
        if isinstance(inputs, ImageFiles):
            file_batches = self._build_file_batches(inputs, flat_indices.cpu().numpy())
            input_batches = file_batches.iter_on_device(indices.device)
        else:
            input_batches = (inputs.index_select(0, step_indices) for step_indices in flat_indices)
        steps = zip(input_batches, self.targets[indices], split_by_step(weights), strict=True)
        for step_inputs, step_targets, step_weights in steps:
            yield Batch(step_inputs.view(input_shape), step_targets, step_weights)

    def _build_file_batches(self, images: ImageFiles, indices: np.ndarray) -> FileBatches:
        return FileBatches(images, indices)


class ShuffledBatches(MemberBatches):
    """Training batches. An epoch's order and augmentation depend only on its seed.

    Args:
        *arguments: The inputs, targets, member indices, batch size and row weights of
            `MemberBatches`.
        epoch_seed: Returns the seed of the current epoch.
        augment: The image augmentation, or None.
        rank: The index of this process. It gets every `world_size`-th row of each batch.
        world_size: The number of processes.
    """

    def __init__(
        self,
        *arguments: Any,
        epoch_seed: Callable[[], int],
        augment: Augmentation | None = None,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        super().__init__(*arguments)
        self.epoch_seed = epoch_seed
        self.augment = augment
        self.rank_slice = slice(rank, None, world_size)
        self.weights = self.weights * world_size  # DDP averages the ranks' gradients.

    @override
    def __iter__(self) -> Iterator[Batch]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.epoch_seed())
            order = torch.stack([torch.randperm(self.indices.shape[1]) for _ in self.indices])
            inputs = self.inputs
            if self.augment and isinstance(inputs, Tensor):  # Files are augmented as they are read.
                inputs = self.augment(inputs)
        order = order.to(self.indices.device)
        indices = self.indices.gather(1, order)
        weights = self.weights.gather(1, order)
        yield from self._iter_batches(inputs, indices, weights, self.rank_slice)

    @override
    def _build_file_batches(self, images: ImageFiles, indices: np.ndarray) -> FileBatches:
        seed = derive_seed(self.epoch_seed(), self.rank_slice.start)
        return FileBatches(images, indices, self.augment, seed)


class FixedStepBatches(MemberBatches):
    """Training batches for epochs with a fixed number of steps, regardless of the row count.

    Each member cycles through one random permutation of its rows. An epoch takes the next
    `step_count × batch_size` rows of that cycle and shuffles them, so it depends only on `seed` and
    the epoch's index.

    Args:
        inputs: The inputs of all rows: a tensor on the device, or image files.
        targets: The targets of all rows, on the device.
        member_indices: The row indices of each member.
        batch_size: The number of rows in a batch, over all processes.
        row_weights: The sample weights of all rows, or None for equal weights.
        step_count: The number of batches in an epoch.
        seed: The seed of the row order.
        epoch: Returns the index of the current epoch.
        rank: The index of this process. It gets every `world_size`-th row of each batch.
        world_size: The number of processes.
    """

    def __init__(
        self,
        inputs: Images,
        targets: Tensor,
        member_indices: Sequence[np.ndarray],
        batch_size: int,
        row_weights: np.ndarray | None,
        *,
        step_count: int,
        seed: int,
        epoch: Callable[[], int],
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.inputs = inputs
        self.targets = targets
        self.row_weights = row_weights
        self.step_count = step_count
        self.batch_size = batch_size
        self.seed = seed
        self.get_epoch = epoch
        rng = np.random.default_rng(seed)
        self.permutations = [rng.permutation(indices) for indices in member_indices]
        self.rank_slice = slice(rank, None, world_size)
        self.world_size = world_size
        # Each member's total weight in an epoch; `__iter__` computes the row weights. In a fused
        # epoch this object is Lightning's batch, and the history callback reads its `weights`.
        self.weights = torch.full(
            (len(member_indices), 1), float(step_count), device=targets.device
        )

    @override
    def __iter__(self) -> Iterator[Batch]:
        length = self.step_count * self.batch_size
        epoch = self.get_epoch()
        offsets = np.random.default_rng([self.seed, epoch]).permutation(length) + epoch * length
        indices = np.stack([cycle[offsets % len(cycle)] for cycle in self.permutations])
        weights = np.ones(indices.shape) if self.row_weights is None else self.row_weights[indices]
        weights *= self.step_count * self.world_size / weights.sum(1, keepdims=True)
        device_indices = torch.as_tensor(indices, device=self.targets.device)
        device_weights = torch.as_tensor(weights, device=self.targets.device).float()
        yield from self._iter_batches(self.inputs, device_indices, device_weights, self.rank_slice)


@dataclass
class FusedEpoch:
    """A loader whose only item is a whole epoch, which avoids Lightning's overhead per step.

    Attributes:
        batches: The batches of an epoch.
    """

    batches: Iterable[Batch]

    def __len__(self) -> int:
        return 1

    def __iter__(self) -> Iterator[Iterable[Batch]]:
        yield self.batches
