"""Reuses the trained stages of an earlier run, which `ensemble.source` names.

A cascade is Tao's voting ensemble: a sequence of stages, each deciding the rows on which its
members (networks) agree. The stages are named "model1", "model2" and so on. Each has
`ensemble.folds` members, or twice as many with `ensemble.partition=both`. A member's record is its
stored outputs, metric history and timings.
"""

from typing import Any

from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError
from surefoot.io.atomic import read_json, write_bytes
from surefoot.progress import log
from surefoot.serialization.run_directory import RunDirectory


def find_reusable_stages(config: RunConfig, data_fingerprint: str) -> list[str]:
    """Find the stages of `ensemble.source` that this run can copy instead of training.

    The data and the first stage's settings must match, but the seed and the `trainer` settings,
    such as the epoch limit, may differ. Later stages are included only if their settings match too.

    Args:
        config: This run's resolved config.
        data_fingerprint: The hash of this run's rows and splits.

    Returns:
        The stage names in order. The list is empty if `ensemble.source` is not set.

    Raises:
        SurefootError: If the source is not a finished run with a first stage, or if it used
            different data or different settings for that stage.
    """
    if not config.ensemble.source:
        return []
    source = RunDirectory(config.ensemble.source)
    if not source.is_finished or not _has_stage(source, "model1"):
        raise SurefootError(
            f"ensemble.source={source.path} is not a finished run with a stage named model1. "
            "Use a run trained with ensemble=original or ensemble=cascade."
        )
    source_config = RunConfig.model_validate(source.read_config())
    if read_json(source.provenance)["data"] != data_fingerprint:
        raise SurefootError(
            f"ensemble.source={source.path} used different data or a different split "
            f"(dataset={source_config.dataset.name}). Use the same dataset settings in this run."
        )
    settings = _get_first_stage_settings(config)
    source_settings = _get_first_stage_settings(source_config)
    differing_keys = [key for key in settings if settings[key] != source_settings[key]]
    if differing_keys:
        raise SurefootError(
            f"ensemble.source={source.path} differs from this run in {', '.join(differing_keys)}. "
            "Use the same settings, which are stored in its config.yaml."
        )

    stage_count = 1
    if _get_later_stage_settings(config) == _get_later_stage_settings(source_config):
        stage_count += config.ensemble.depth
    stages = [f"model{index + 1}" for index in range(stage_count)]
    return [stage for stage in stages if _has_stage(source, stage)]


def copy_stages(config: RunConfig, stages: list[str], directory: RunDirectory) -> None:
    """Copy the members and records of stages from `ensemble.source`, so training skips them.

    Args:
        config: This run's resolved config.
        stages: The stage names, from `find_reusable_stages`.
        directory: The destination: the run directory, or its `backtest/` subdirectory for the model
            that trains on only the earlier rows of data split by time.
    """
    partition_count = 2 if config.ensemble.partition == "both" else 1
    member_count = config.ensemble.folds * partition_count
    for stage in stages:
        assert config.ensemble.source is not None
        source = RunDirectory(config.ensemble.source / directory.path.relative_to(config.run_dir))
        log.info(f"Reusing the stage {stage} from {source.path}")
        for index in range(member_count):
            # The record marks a member as complete, so it is copied last.
            member_bytes = source.get_member_path(stage, index).read_bytes()
            write_bytes(directory.get_member_path(stage, index), member_bytes)
            record_bytes = source.get_record_path(stage, index).read_bytes()
            write_bytes(directory.get_record_path(stage, index), record_bytes)


def _has_stage(directory: RunDirectory, stage: str) -> bool:
    return directory.get_record_path(stage, 0).exists()


def _get_first_stage_settings(config: RunConfig) -> dict[str, Any]:
    """Return the settings that affect the first stage, except the seed and `trainer`."""
    groups = {"model", "head", "activation", "regularizer", "uncertainty", "ood", "analysis"}
    return config.model_dump(include=groups) | {
        "ensemble.partition": config.ensemble.partition,
        "ensemble.folds": config.ensemble.folds,
    }


def _get_later_stage_settings(config: RunConfig) -> tuple[Any, ...]:
    """Return the settings that affect only the stages after the first."""
    return config.ensemble.second_model, config.ensemble.oversample
