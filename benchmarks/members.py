"""The time to train an ensemble of 20 small MLPs on digits, against torchensemble.

    make bench BENCH=members

Neither implementation runs validation.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchensemble import VotingClassifier

from benchmarks.fitting import ACCURACY, train_and_score
from benchmarks.timing import MODEL, Comparison, compare_timings, time_alternately
from surefoot.data.bundled import Digits

MEMBER_COUNT = 20
WIDTH = 64
EPOCH_COUNT = 50
BATCH_SIZE = 64
LEARNING_RATE = 5e-3
STDOUT_DESCRIPTOR = 1


class SmallMLP(nn.Sequential):
    def __init__(self) -> None:
        hidden = [nn.Linear(64, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        super().__init__(nn.Flatten(), *hidden, nn.Linear(WIDTH, 10))


def run_model() -> float:
    """Train with Surefoot, and return the test accuracy."""
    return train_and_score(
        "trainer=cpu",
        f"trainer.max_epochs={EPOCH_COUNT}",
        "dataset.validation=0",
        f"model.hidden=[{WIDTH},{WIDTH}]",
        "model.scaling=unit",
        "activation=relu",
        f"model.recipe.batch_size={BATCH_SIZE}",
        f"model.recipe.learning_rate={LEARNING_RATE}",
        "model.recipe.schedule=constant",
        "model.recipe.checkpoint=last",
        "ensemble=average",
        f"ensemble.members={MEMBER_COUNT}",
        "ensemble.early_exit=false",
    )


def run_baseline(job_count: int) -> float:
    """Train with torchensemble, and return the test accuracy."""
    # Lightning sets this variable, which would slow the baseline's Adam.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    torch.manual_seed(0)
    data = Digits(None, validation=0).prepare_and_setup()
    x = data.inputs / 255
    train = data.splits.train
    dataset = TensorDataset(x[train], torch.as_tensor(data.targets[train]))
    loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
    model = VotingClassifier(
        estimator=SmallMLP, n_estimators=MEMBER_COUNT, cuda=False, n_jobs=job_count
    )
    model.set_optimizer("Adam", lr=LEARNING_RATE)
    model.fit(loader, EPOCH_COUNT, log_interval=10**9, save_model=False)
    predictions = model.predict(x[data.splits.test]).argmax(1).numpy()
    return (predictions == data.reveal_test_targets()).mean()


@contextmanager
def suppress_stdout() -> Iterator[None]:
    """Redirect the file descriptor, which also silences child processes."""
    saved_descriptor = os.dup(STDOUT_DESCRIPTOR)
    os.dup2(os.open(os.devnull, os.O_WRONLY), STDOUT_DESCRIPTOR)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, STDOUT_DESCRIPTOR)


def run_comparisons() -> Iterator[Comparison]:
    logging.disable(logging.INFO)
    functions = {MODEL: run_model}
    for job_count in (1, 2):
        functions[f"torchensemble, `n_jobs={job_count}`"] = partial(run_baseline, job_count)
    with suppress_stdout():  # torchensemble's workers print a line per member and epoch.
        timings = time_alternately(functions, round_count=5)
    task = f"Training {MEMBER_COUNT} members of 64-{WIDTH}-{WIDTH}-10 for {EPOCH_COUNT} epochs"
    yield compare_timings(task, timings, ACCURACY)
