"""Decoding image batches in background threads."""

import os
import threading

import numpy as np
import pytest
import torch

from surefoot.data.augmentation import build_augmentation
from surefoot.data.streaming import PREFETCH_FACTOR, FileBatches
from surefoot.io.images import find_images
from surefoot.preprocessing.images import ImageFiles

CPU = torch.device("cpu")


def build_batches(photos, worker_count):
    images = ImageFiles(find_images(photos), (3, 8, 8), worker_count)
    augment = build_augmentation(["crop", "flip", "cutout"])
    return FileBatches(images, np.arange(60).reshape(20, 3), augment, seed=1)


@pytest.fixture
def decoding_threads(monkeypatch):
    """The process id and the thread of each call of `ImageFiles.load`."""
    calls = []
    load = ImageFiles.load

    def record_load(images, **options):
        calls.append((os.getpid(), threading.current_thread()))
        return load(images, **options)

    monkeypatch.setattr(ImageFiles, "load", record_load)
    return calls


def test_workers_are_threads_of_training_process(photos, decoding_threads):
    list(build_batches(photos, 2).iter_on_device(CPU))
    assert [process_id for process_id, _ in decoding_threads] == [os.getpid()] * 20
    assert threading.current_thread() not in {thread for _, thread in decoding_threads}


def test_closed_iterator_stops_prefetching(photos, decoding_threads):
    iterator = build_batches(photos, 2).iter_on_device(CPU)
    next(iterator)
    iterator.close()
    assert 1 <= len(decoding_threads) <= 2 * PREFETCH_FACTOR + 1
    assert not any(thread.is_alive() for _, thread in decoding_threads)


def test_workers_change_neither_batches_nor_training_noise(photos, device):
    def run_epoch(worker_count):
        torch.manual_seed(0)
        batches = build_batches(photos, worker_count).iter_on_device(device)
        return torch.stack([batch.cpu() + torch.rand(()) for batch in batches])

    assert torch.equal(run_epoch(3), run_epoch(0))
