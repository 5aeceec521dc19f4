"""Adapts a user's LightningDataModule, which has no calibration split, to `DataModule`."""

import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, override

import numpy as np
import torch
from pytorch_lightning.utilities.seed import isolate_rng
from torch import Tensor

from surefoot.data.module import DataModule, Examples
from surefoot.data.splits import Splits, shuffle_stratified
from surefoot.errors import SurefootError
from surefoot.hashing import compute_digest
from surefoot.introspection.batches import parse_tensor_pair
from surefoot.introspection.labels import (
    infer_task,
    parse_soft_labels,
    parse_targets,
    to_hard_labels,
)
from surefoot.introspection.loaders import have_same_rows, read_labeled_tensors

_BATCH_TRANSFORM_HOOKS = ("on_before_batch_transfer", "on_after_batch_transfer")


class DataModuleAdapter(DataModule):
    """Keeps the training and test rows of `source`, and calibrates on part of its validation rows.

    Args:
        source: The user's LightningDataModule.
        data_dir: Unused, because `source` locates its own files.
        **split_options: The other arguments of `DataModule`. The validation rows are divided in the
            ratio `validation` : `calibration`. Without test rows, the fraction `test` of them is
            held out first.

    Attributes:
        raw_targets: The targets of the training and validation rows, in the dtype and shape that
            the loaders yield.
        training_loader: The result of `source.train_dataloader()`.

    Raises:
        SurefootError: If `source` has no validation loader or transforms its batches in a hook, or
            if `keep` (the subsampling fraction) is below 1.
    """

    def __init__(self, source: Any, data_dir: Path, **split_options: Any) -> None:
        super().__init__(data_dir, **split_options)
        self.source = source
        self.name = type(source).__name__
        if not self._is_overridden("val_dataloader"):
            raise SurefootError(
                f"{self.name} needs a val_dataloader, which provides the validation and "
                "calibration rows."
            )
        if self.splitter.keep < 1:
            raise SurefootError("dataset.keep cannot subsample a custom data loader. Set it to 1.")
        hooks = [hook for hook in _BATCH_TRANSFORM_HOOKS if self._is_overridden(hook)]
        if hooks:
            raise SurefootError(
                f"{self.name} changes its batches in {hooks[0]}, which a saved model cannot "
                "reproduce. Move the transform to its Dataset, or to the model's forward method."
            )

    @override
    def prepare_data(self) -> None:
        self.source.prepare_data()

    @override
    def read(self) -> Examples:
        """Concatenate one pass over each of the training, validation and test loaders."""
        splits = self._read_loaders()
        if not hasattr(self.training_loader, "__len__"):
            raise SurefootError(f"{self.name}'s training loader needs a length. Define __len__.")
        notes = [f"{self.name}'s validation rows are divided between validation and calibration."]
        split_inputs = [inputs for inputs, _ in splits]
        split_targets = [targets for _, targets in splits]
        has_test_loader = len(splits) == 3
        if has_test_loader and have_same_rows([(split_inputs[1],)], [(split_inputs[2],)]):
            split_inputs.pop()
            split_targets.pop()
            notes.append(
                "Its test loader yields the same rows, so the test split is taken from them too."
            )
        if len({inputs.shape[1:] for inputs in split_inputs}) > 1:
            raise SurefootError(f"{self.name}'s loaders differ in the shape of their inputs.")

        self._split_sizes = [len(inputs) for inputs in split_inputs]
        self._loader_targets = torch.cat(split_targets)
        self.raw_targets = self._loader_targets[: sum(self._split_sizes[:2])]
        task = self.requested_task or infer_task(self.raw_targets)
        targets = parse_targets(self._loader_targets, task).numpy()
        classes = None if task == "regression" else self._list_classes(int(targets.max()) + 1)
        return Examples(torch.cat(split_inputs), targets, classes, notes=notes)

    def reveal_loader_test_targets(self) -> Tensor:
        """Return the test targets, in the dtype and shape that the loaders yield."""
        return self._loader_targets[self.source_indices[self.splits.test]]

    def _read_loaders(self) -> list[tuple[Tensor, Tensor]]:
        """Return the inputs and targets of the training, validation and any test loader."""
        with isolate_rng(include_cuda=False):
            # Seed every generator, so that a random split in `setup` is the same in every run.
            random.seed(self.split_seed)
            np.random.seed(self.split_seed)  # noqa: NPY002
            torch.default_generator.manual_seed(self.split_seed)
            self.source.setup("fit")
            self.training_loader = self.source.train_dataloader()
            inputs, targets = read_labeled_tensors(self.source.val_dataloader())
            splits = [self._read_training_rows(targets), (inputs, targets)]
            if self._is_overridden("test_dataloader"):
                self.source.setup("test")
                splits.append(read_labeled_tensors(self.source.test_dataloader()))
        return splits

    def _read_training_rows(self, validation_targets: Tensor) -> tuple[Tensor, Tensor]:
        """Read one pass. Soft labels, as from MixUp, become each row's most probable class."""
        if (self.requested_task or infer_task(validation_targets)) == "regression":
            return read_labeled_tensors(self.training_loader)

        def read_batches() -> Iterator[tuple[Tensor, Tensor]]:
            for inputs, targets in map(parse_tensor_pair, self.training_loader):
                # A batch in which MixUp left every label intact is one-hot.
                is_reshaped = targets.shape[1:] != validation_targets.shape[1:]
                if is_reshaped or parse_soft_labels(targets) is not None:
                    targets = to_hard_labels(targets, validation_targets)
                yield inputs, targets

        return read_labeled_tensors(read_batches())

    @override
    def _compute_fingerprint(self) -> str:
        """Hash the held-out rows. A loader may shuffle and augment the training rows at random."""
        splits = self.splits
        held_out = np.concatenate([splits.validation, splits.calibration, splits.test])
        return compute_digest(
            self.inputs[held_out],
            torch.as_tensor(self.targets[held_out]),
            torch.as_tensor(self.reveal_test_targets()),
            len(splits.train),
        )

    def _list_classes(self, class_count: int) -> list[Any]:
        """Return `source.classes` (as in torchvision) if it lists every class, or else indices."""
        names = np.asarray(getattr(self.source, "classes", ())).tolist()
        if np.ndim(names) == 1 and len(names) >= class_count:
            return names
        return list(range(max(class_count, 2)))

    @override
    def _split_rows(self, examples: Examples) -> Splits:
        boundaries = np.cumsum(self._split_sizes[:2])
        train, pool, test = np.split(np.arange(len(examples.targets)), boundaries)
        pool = shuffle_stratified(pool, self._labels, self.split_seed)
        splitter = self.splitter
        if not len(test):
            test, pool = np.split(pool, [round(splitter.test * len(pool))])
        held_out_fraction = splitter.validation + splitter.calibration
        calibration_fraction = splitter.calibration / (held_out_fraction or 1)
        calibration, validation = np.split(pool, [round(calibration_fraction * len(pool))])
        return Splits(np.sort(train), np.sort(validation), np.sort(calibration), np.sort(test))

    @override
    def _convert_matrix_to_table(self, examples: Examples) -> Examples:
        return examples  # The user's model expects the loaders' tensors unchanged.

    @override
    def _is_image_tensor(self, inputs: Tensor) -> bool:
        return inputs.ndim == 4 and inputs.dtype == torch.uint8 and inputs.shape[1] in (1, 3)

    def _is_overridden(self, method_name: str) -> bool:
        """Check whether `source` overrides a hook of either `lightning` or `pytorch_lightning`."""
        method = getattr(self.source, method_name, None)
        module_name = getattr(method, "__module__", "lightning")
        return not module_name.endswith(("lightning", ".core.hooks"))
