"""Migrates a sweep of an earlier format, so that it resumes with its original defaults."""

from typing import Any

from surefoot.config.schema import ModelConfig, RunConfig

_FORMAT_1_TABLE_DATASETS = {"table", "boston", "diabetes"}


def migrate_sweep_command(command: dict[str, Any]) -> dict[str, Any]:
    """Add `model=mlp` to a format 1 sweep that relied on it as the default model for tables.

    Args:
        command: The contents of `sweep.json`. Format 1 has no "format" key.

    Returns:
        The command in format 2 if it was in format 1, and otherwise unchanged.
    """
    if "format" in command:
        return command
    arguments = list(command["arguments"])
    overrides = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        overrides[key] = value
    datasets = overrides.get("dataset", "").split(",")
    if _FORMAT_1_TABLE_DATASETS.intersection(datasets) and "model" not in overrides:
        arguments.append("model=mlp")
    return command | {"format": 2, "arguments": arguments}


def migrate_job_config(config: RunConfig, command: dict[str, Any]) -> RunConfig:
    """Disable the backbone approximations in a job of a sweep that began before format 3.

    Args:
        config: The job's config, composed with the current defaults.
        command: The contents of the sweep's `sweep.json`.

    Returns:
        The config with which the job must run.
    """
    if command.get("format", 1) >= 3:
        return config
    ensemble_models = {
        key: _disable_approximations(value)
        for key, value in config.ensemble
        if isinstance(value, ModelConfig)
    }
    return config.replace_fields(
        model=_disable_approximations(config.model),
        ensemble=config.ensemble.replace_fields(**ensemble_models),
    )


def _disable_approximations(model: ModelConfig) -> ModelConfig:
    """Disable int8 quantization and token merging, and resize position embeddings as timm does."""
    if model.backbone is None:
        return model
    return model.replace_fields(
        backbone=model.backbone.replace_fields(positions="timm", int8=False, merge=0.0)
    )
