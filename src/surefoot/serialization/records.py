"""The record of an ensemble member (one network): its outputs, metric history and timings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from surefoot.outputs import MemberOutput
from surefoot.serialization.migrations.records import migrate_record
from surefoot.serialization.state_file import read_state, write_state


@dataclass(frozen=True)
class MemberRecord:
    """The results of one member. Later training and voting reuse them without running its network.

    Attributes:
        ids: The ids of the rows in `output`, in ascending order.
        output: The member's output for those rows.
        history: The value of each metric in each epoch.
        selected_epoch: The epoch whose weights were kept.
        test_predictions: The predictions after each epoch, `[epoch_count, test_row_count]`. Empty
            unless `trainer.watch_test` is set.
        seconds: This member's time in each phase: "fit" (training), "analysis" (clustering its
            layers) and "methods" (fitting its uncertainty estimator and OOD score).
    """

    ids: np.ndarray
    output: MemberOutput
    history: dict[str, list[float]]
    selected_epoch: int
    test_predictions: np.ndarray
    seconds: dict[str, float]

    @classmethod
    def create_empty(
        cls,
        history: dict[str, list[float]],
        selected_epoch: int,
        test_predictions: np.ndarray,
        seconds: dict[str, float],
    ) -> Self:
        """Return the record of a member that is trained but has no outputs yet.

        Args:
            history: The value of each metric in each epoch.
            selected_epoch: The epoch whose weights were kept.
            test_predictions: The predictions for the test rows in each epoch, or an empty array.
            seconds: The time attributed to this member so far.
        """
        empty = np.empty(0)
        output = MemberOutput(empty, empty, empty, empty)
        return cls(empty, output, history, selected_epoch, test_predictions, seconds)

    def get_output(self, ids: np.ndarray) -> MemberOutput:
        """Return the member's output for a subset of the rows.

        Args:
            ids: Row ids, all of which must be in `self.ids`.
        """
        return self.output[np.searchsorted(self.ids, ids)]


def write_record(file: Path, record: MemberRecord) -> None:
    """Write a training record.

    Args:
        file: The safetensors file to write.
        record: The record to store.
    """
    output = record.output
    stored = {
        "ids": torch.as_tensor(record.ids),
        "output": {
            "outputs": torch.as_tensor(output.outputs),
            "spread": torch.as_tensor(output.std),
            "good": torch.as_tensor(output.is_good),
            "novelty": torch.as_tensor(output.ood_scores),
        },
        "history": record.history,
        "chosen_epoch": record.selected_epoch,
        "watched": torch.as_tensor(record.test_predictions),
        "seconds": record.seconds,
    }
    write_state(file, stored)


def read_record(file: Path) -> MemberRecord:
    """Read a training record of any format version.

    Args:
        file: The safetensors file to read.

    Returns:
        The record.
    """
    stored = migrate_record(read_state(file))
    stored_output = stored["output"]
    output = MemberOutput(
        outputs=stored_output["outputs"].numpy(),
        std=stored_output["spread"].numpy(),
        is_good=stored_output["good"].numpy(),
        ood_scores=stored_output["novelty"].numpy(),
    )
    return MemberRecord(
        ids=stored["ids"].numpy(),
        output=output,
        history=stored["history"],
        selected_epoch=stored["chosen_epoch"],
        test_predictions=stored["watched"].numpy(),
        seconds=stored["seconds"],
    )
