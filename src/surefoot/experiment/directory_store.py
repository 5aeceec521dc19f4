"""Stores trained ensemble members in a run directory, so that an interrupted run can resume.

A member is one network of an ensemble, and a stage is a group of members with one architecture. A
member's record is its stored outputs, metric history and timings. A fit is one call of
`Trainer.fit`, with a name such as "model-0".
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, override

import torch
from filelock import FileLock

from surefoot.serialization.members import encode_member, read_member
from surefoot.serialization.records import read_record, write_record
from surefoot.serialization.run_directory import RunDirectory
from surefoot.serialization.state_file import write_state
from surefoot.task import Task
from surefoot.training.store import MemberStore, TrainedMember


@dataclass(frozen=True)
class DirectoryStore(MemberStore):
    """A `MemberStore` on disk. Each member has a weights file and a record file.

    Attributes:
        directory: The directory that contains the files.
    """

    directory: RunDirectory

    @override
    def read(
        self, stage: str, index: int, task: Task, device: torch.device
    ) -> TrainedMember | None:
        record_path = self.directory.get_record_path(stage, index)
        if not record_path.exists():
            return None
        member_path = self.directory.get_member_path(stage, index)
        # A model that only makes out-of-fold predictions has a record and no weights file.
        member = read_member(member_path, task, device) if member_path.exists() else None
        return member, read_record(record_path)

    @override
    def write(self, stage: str, index: int, trained: TrainedMember) -> None:
        """Write the weights and then the record, whose existence marks the member as complete."""
        member, record = trained
        if member:
            write_state(self.directory.get_member_path(stage, index), encode_member(member))
        write_record(self.directory.get_record_path(stage, index), record)

    @override
    def lock_fit(self, fit_name: str) -> AbstractContextManager[Any]:
        self.directory.path.mkdir(parents=True, exist_ok=True)
        return FileLock(self.directory.path / f".{fit_name}.lock")

    @override
    def get_checkpoint_path(self, fit_name: str) -> Path:
        return self.directory.checkpoints / f"{fit_name}.ckpt"
