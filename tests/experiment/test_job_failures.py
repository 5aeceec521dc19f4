"""Handling of sweep jobs whose process is killed."""

from types import SimpleNamespace

import pytest
from submitit.core.core import Job
from submitit.core.utils import UncompletedJobError

from surefoot.experiment.job_failures import tolerate_killed_submitit_jobs


def test_killed_submitit_job_is_reported_instead_of_raising(tmp_path, monkeypatch):
    def raise_uncompleted(job):
        raise UncompletedJobError("killed")

    submission = SimpleNamespace(args=(["seed=1"], "hydra.sweep.dir", 3))
    monkeypatch.setattr(Job, "results", raise_uncompleted)
    monkeypatch.setattr(Job, "submission", lambda job: submission)
    kills = []

    def record_kill(job_number, overrides, message):
        kills.append((job_number, overrides))

    with tolerate_killed_submitit_jobs(record_kill):
        Job(tmp_path, "0").results()
    assert kills == [(3, ["seed=1"])]


def test_job_results_is_restored_after_an_error():
    original_results = Job.results
    with pytest.raises(RuntimeError), tolerate_killed_submitit_jobs(print):
        raise RuntimeError
    assert Job.results is original_results
