"""Connects the ranks that torchrun or SLURM has started, if any.

The ranks share two process groups. The control group, on gloo, carries rank 0's messages. It
lasts as long as the process and has a long timeout. The training group, torch's default group,
carries the gradients. It lasts for one job and has a short timeout.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from typing import Any, override

import torch
import torch.distributed as dist
from lightning_fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    TorchElasticEnvironment,
)

from surefoot.errors import SurefootError
from surefoot.training.distributed import environment
from surefoot.training.lightning_internals import UncheckedSlurmEnvironment

# The other ranks wait this long while rank 0 extracts features or analyzes a trained model. Gloo
# detects a terminated rank immediately, regardless of the timeout.
CONTROL_GROUP_TIMEOUT = timedelta(hours=24)
# NCCL detects a terminated rank only through this timeout.
TRAINING_GROUP_TIMEOUT = timedelta(minutes=10)

# The range of the default rendezvous port under SLURM, and the offset between consecutive jobs.
MIN_PORT = 15_000
PORT_COUNT = 10_000
PORTS_PER_JOB = 101


class SlurmTaskEnvironment(UncheckedSlurmEnvironment):
    """Presents each task of one `srun` to Lightning as a node with one device.

    Lightning's `SLURMEnvironment` requires `--ntasks-per-node`, the same number of tasks on every
    node, and that each task sees all GPUs of its node.
    """

    def __init__(self) -> None:
        super().__init__(auto_requeue=False)

    @property
    @override
    def main_address(self) -> str:
        # A job step does not necessarily run on the first node of its job.
        first_node = self.resolve_root_node_address(os.environ["SLURM_STEP_NODELIST"])
        return os.environ.get("MASTER_ADDR", first_node)

    @property
    @override
    def main_port(self) -> int:
        # The steps of one job may share a node, and so may consecutive jobs of an array.
        offset = PORTS_PER_JOB * int(os.environ["SLURM_JOB_ID"]) + int(os.environ["SLURM_STEP_ID"])
        return int(os.environ.get("MASTER_PORT", MIN_PORT + offset % PORT_COUNT))

    @override
    def world_size(self) -> int:
        return int(os.environ["SLURM_STEP_NUM_TASKS"])

    @override
    def node_rank(self) -> int:
        return self.global_rank()

    @override
    def local_rank(self) -> int:
        return 0

    @override
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


@dataclass(frozen=True)
class _Connection:
    """The state that the ranks keep from one job to the next."""

    cluster: ClusterEnvironment
    store: dist.Store
    # The control group. Torch does not track it, so it outlives the default group.
    messages: Any
    job_counter: Iterator[int] = field(default_factory=count)


_connection: _Connection | None = None


def connect_ranks() -> None:
    """Create the control group, unless it exists. Without this call, a process trains alone.

    Raises:
        SurefootError: If the rendezvous with the other ranks fails.
    """
    global _connection
    if _connection:
        return
    cluster: ClusterEnvironment
    if environment.is_under_torchrun():
        cluster = TorchElasticEnvironment()
    else:
        cluster = SlurmTaskEnvironment()
    address = cluster.main_address
    port = cluster.main_port
    rank = cluster.global_rank()
    world_size = cluster.world_size()
    os.environ.update(MASTER_ADDR=address, MASTER_PORT=str(port))
    try:
        rendezvous = dist.rendezvous("env://", rank, world_size, timeout=TRAINING_GROUP_TIMEOUT)
        store, *_ = next(rendezvous)
    except dist.DistError as error:
        raise SurefootError(
            f"The ranks cannot connect at {address}:{port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR and MASTER_PORT to a free port on rank 0's node."
        ) from None
    control_group = dist.ProcessGroupGloo(
        dist.PrefixStore("messages", store), rank, world_size, CONTROL_GROUP_TIMEOUT
    )
    _connection = _Connection(cluster, store, control_group)


def is_connected() -> bool:
    """Return whether `connect_ranks` has succeeded in this process."""
    return _connection is not None


def is_rank_zero() -> bool:
    """Return whether this process is rank 0, or trains alone."""
    return not is_connected() or environment.get_rank() == 0


def broadcast_from_rank_zero(message: Any = None) -> Any:
    """Wait for all ranks, and send rank 0's message to each over the control group.

    Args:
        message: A picklable object. It is ignored on the other ranks.

    Returns:
        Rank 0's message, or `message` itself if this process is not connected.

    Raises:
        SurefootError: If another rank has terminated.
    """
    if not _connection:
        return message
    objects = [message]
    group = _connection.messages
    try:
        group.barrier().wait()
        dist.broadcast_object_list(objects, group=group, group_src=0, device=torch.device("cpu"))
    except RuntimeError:
        raise SurefootError("Another rank has ended. See its log for the cause.") from None
    return objects[0]


def init_training_group(device: torch.device) -> None:
    """Initialize torch's default process group for one job. Lightning then uses that group.

    Args:
        device: The training device. Its type selects the backend.
    """
    assert _connection
    if device.type == "cuda":
        # With --gpus-per-node, a task sees all of its node's GPUs, which NCCL's peer-to-peer
        # transport needs. A task that SLURM binds to one GPU sees only index 0.
        torch.cuda.set_device(environment.get_local_rank() % torch.cuda.device_count())
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
        store=dist.PrefixStore(f"job {next(_connection.job_counter)}", _connection.store),
        rank=_connection.cluster.global_rank(),
        world_size=_connection.cluster.world_size(),
        timeout=TRAINING_GROUP_TIMEOUT,
    )


def get_trainer_topology(device: torch.device) -> tuple[ClusterEnvironment, dict[str, Any]]:
    """Describe the launched processes to Lightning's Trainer.

    Args:
        device: The training device of this process.

    Returns:
        The cluster environment plugin, and the arguments `devices`, `num_nodes` and `strategy`.
    """
    cluster = _connection.cluster if _connection else LightningEnvironment()
    node_count = cluster.world_size()
    devices: int | list[int] = [device.index] if device.type == "cuda" else 1
    if isinstance(cluster, TorchElasticEnvironment):
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        node_count //= devices
    strategy = "ddp" if _connection else "auto"
    return cluster, {"devices": devices, "num_nodes": node_count, "strategy": strategy}
