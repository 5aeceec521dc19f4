"""The interface through which training stores ensemble members and their records.

A member is one network of an ensemble, and a stage is a group of members with one architecture. A
member's record is its stored outputs, metric history and timings. A fit is one call of
`Trainer.fit`, which trains some or all members of a stage.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from surefoot.serialization.records import MemberRecord
from surefoot.task import Task
from surefoot.torch_backend.member import Member

# The member is None for a cross-validation model, of which only the record is kept.
TrainedMember = tuple[Member | None, MemberRecord]


class MemberStore:
    """The default store, which keeps nothing. The command line's subclass uses a run directory."""

    def read(
        self, stage: str, index: int, task: Task, device: torch.device
    ) -> TrainedMember | None:
        """Return a stored member and its record, or None if the store does not contain it.

        Args:
            stage: The name of the member's stage, such as "model".
            index: The member's index in that stage.
            task: The classes or the regression target that it was trained for.
            device: The device to load its network onto.
        """
        return None

    def write(self, stage: str, index: int, trained: TrainedMember) -> None:
        """Store a member and its record.

        Args:
            stage: The name of the member's stage, such as "model".
            index: The member's index in that stage.
            trained: The pair `(member, record)`. If `member` is None, only the record is stored.
        """

    def lock_fit(self, fit_name: str) -> AbstractContextManager[Any]:
        """Return a lock that blocks other processes from running the same fit.

        Args:
            fit_name: The name of the fit, such as "model-0".
        """
        return nullcontext()

    def get_checkpoint_path(self, fit_name: str) -> Path | None:
        """Return the checkpoint file from which a fit resumes, or None to save no checkpoint.

        Args:
            fit_name: The name of the fit, such as "model-0".
        """
        return None
