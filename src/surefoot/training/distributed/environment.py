"""Reads this process's rank from the environment of torchrun or SLURM, without importing torch."""

import os


def is_under_torchrun() -> bool:
    """Return whether torchrun started this process."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_distributed_launch() -> bool:
    """Return whether this process was started by torchrun, or by `srun` as one of several tasks."""
    # Not SLURM_NTASKS: it is also set in a batch script, which is a single process.
    return is_under_torchrun() or int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1


def get_rank() -> int:
    """Return the rank of this process among all processes, or 0 outside a distributed launch."""
    return _read_rank_variable("RANK", "SLURM_PROCID")


def get_local_rank() -> int:
    """Return the rank of this process on its node, or 0 outside a distributed launch."""
    return _read_rank_variable("LOCAL_RANK", "SLURM_LOCALID")


def _read_rank_variable(torchrun_variable: str, slurm_variable: str) -> int:
    if not is_distributed_launch():
        return 0
    variable = torchrun_variable if is_under_torchrun() else slurm_variable
    return int(os.environ[variable])
