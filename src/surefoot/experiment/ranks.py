"""Runs one job on one or more devices, with distributed data parallel training.

Rank 0 executes the run. Every other rank is a worker, which only takes part in the fits (the calls
of `Trainer.fit`). Rank 0 broadcasts the job's config, then the specification of each fit, and then
None to end the job.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import torch.distributed as dist

from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError, format_error
from surefoot.experiment import process, run_lock
from surefoot.experiment.context import RunContext
from surefoot.experiment.run import run_experiment
from surefoot.progress import log
from surefoot.serialization.run_directory import RunDirectory
from surefoot.training.config_resolution import resolve_config
from surefoot.training.distributed import environment, process_group
from surefoot.training.stage_trainer import StageTrainer
from surefoot.training.trainer import choose_device


def run_on_devices(config: RunConfig) -> RunDirectory | None:
    """Run a job in this process, in new ranks, or as one rank of a torchrun or SLURM launch.

    Args:
        config: The job's config. `trainer.devices` above 1 starts that many ranks, unless this
            process is already a rank.

    Returns:
        The finished run's directory, or None on a worker rank.

    Raises:
        SurefootError: If the run fails with a user error, or a rank fails.
    """
    process.prepare_for_training()
    with process.allow_working_directory_imports():
        if environment.is_distributed_launch():
            return _run_as_rank(config)
        if config.trainer.devices > 1:
            _launch_ranks(config)
        else:
            run_experiment(config)
    return RunDirectory(config.run_dir)


def select_slot_device(slot: int, device_count: int) -> None:
    """Set the current GPU, so that the concurrent jobs of a sweep use different GPUs.

    CPU threads need no such assignment, because joblib divides them among its workers.

    Args:
        slot: The job's index among the jobs that are running now.
        device_count: The number of devices that each job uses.
    """
    if torch.cuda.is_available() and not environment.is_distributed_launch():
        torch.cuda.set_device(slot * device_count % torch.cuda.device_count())


def _launch_ranks(config: RunConfig) -> None:
    """Run the job in new processes under torchrun, and wait for them.

    Lightning's launcher would repeat the command line, and so a whole sweep, in every rank.
    """
    run_lock.check_directory_available(RunDirectory(config.run_dir))
    variables = _build_rank_variables(config)
    with tempfile.TemporaryDirectory() as temporary_directory:
        config_file = Path(temporary_directory, "config.json")
        config_file.write_text(json.dumps(config.to_dict()))
        command = [
            *(sys.executable, "-m", "torch.distributed.run"),
            f"--nproc-per-node={config.trainer.devices}",
            "--standalone",
            "--local-addr=127.0.0.1",
            *("-m", "surefoot.experiment.rank_main", str(config_file)),
        ]
        with subprocess.Popen(command, env=variables) as torchrun:
            try:
                exit_status = torchrun.wait()
            finally:
                torchrun.terminate()  # torchrun forwards the signal, so no rank outlives the job.
                torchrun.wait()
    if exit_status != 0:
        raise SurefootError("A rank failed. Its error is printed above.")


def _build_rank_variables(config: RunConfig) -> dict[str, str]:
    """Return the ranks' environment variables, which assign them CPU threads and GPUs."""
    rank_count = config.trainer.devices
    device = choose_device(config.trainer)
    thread_count = max(1, torch.get_num_threads() // rank_count)
    variables = os.environ | {"OMP_NUM_THREADS": str(thread_count)}
    if device.type != "cuda":
        return variables

    all_gpus = ",".join(str(index) for index in range(torch.cuda.device_count()))
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", all_gpus).split(",")
    gpu_count = len(visible_gpus)
    if rank_count > gpu_count:
        raise SurefootError(f"trainer.devices={rank_count}, but there are only {gpu_count} GPUs.")
    # Start at the current device, which `select_slot_device` has set for this job.
    job_gpus = [visible_gpus[(device.index + rank) % gpu_count] for rank in range(rank_count)]
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(job_gpus)
    return variables


def _run_as_rank(config: RunConfig) -> RunDirectory | None:
    """Execute the run on rank 0, or take part in its fits on a worker rank."""
    device = choose_device(config.trainer)
    process_group.connect_ranks()
    # Each rank that composed its own config has generated a different `run_dir`.
    config = process_group.broadcast_from_rank_zero(config)
    process_group.init_training_group(device)
    if not process_group.is_rank_zero():
        _join_fits(config)
        dist.destroy_process_group()
        return None
    run_experiment(config)
    end_job()
    return RunDirectory(config.run_dir)


def _join_fits(config: RunConfig) -> None:
    """On a worker rank, run each fit that rank 0 broadcasts, until it broadcasts None."""
    context = RunContext(config)
    data = context.build_data_module()
    trainers = StageTrainer.create_for_data(resolve_config(config, data, context), data, context)
    while fit_spec := process_group.broadcast_from_rank_zero():
        # Data that is split by time has a first trainer for the backtest on the earlier rows.
        trainer = trainers[0] if fit_spec.is_backtest else trainers[-1]
        trainer.fit(fit_spec)


def end_job() -> None:
    """On rank 0, signal the workers that the job has no more fits. Does nothing between jobs."""
    if dist.is_initialized():
        try:
            process_group.broadcast_from_rank_zero(None)
        finally:
            dist.destroy_process_group()


@contextmanager
def coordinate_sweep_ranks() -> Iterator[None]:
    """Run the block, which is a sweep, on rank 0 only.

    A worker rank never enters the block. It takes part in each job, and exits when the sweep ends.
    """
    process_group.connect_ranks()
    if not process_group.is_rank_zero():
        process.prepare_for_training()
        with process.allow_working_directory_imports():
            while config := process_group.broadcast_from_rank_zero():
                _join_sweep_job(config)
        sys.exit(0)
    try:
        yield
    finally:
        # After an interrupted job, the workers may be in a fit and cannot receive the message.
        if not dist.is_initialized():
            with suppress(SurefootError):
                process_group.broadcast_from_rank_zero(None)


def _join_sweep_job(config: RunConfig) -> None:
    """On a worker rank, take part in one job. Survive an error if rank 0 also ends the job."""
    process_group.init_training_group(choose_device(config.trainer))
    try:
        _join_fits(config)
    except Exception as error:
        log.error(f"Rank {environment.get_rank()} failed: {format_error(error) or repr(error)}")
        next_fit_spec = process_group.broadcast_from_rank_zero()
        if next_fit_spec:  # Rank 0 continues the job, so only this rank has failed.
            raise
    dist.destroy_process_group()
