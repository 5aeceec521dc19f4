"""Experiment tracking with CSV files, TensorBoard or Weights & Biases (W&B).

Nothing leaves the machine unless `logger=wandb`. A fit is one call of `Trainer.fit`; a run may have
several.
"""

import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, override

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger

from surefoot.config.schema import RunConfig
from surefoot.errors import SurefootError
from surefoot.experiment import run_lock, wandb_client
from surefoot.experiment.upload_policy import UploadPolicy
from surefoot.hashing import derive_seed
from surefoot.progress import log
from surefoot.report.contents import RunResults, flatten_config, format_run_title
from surefoot.report.plotting import use_plot_style
from surefoot.report.run_page import plot_run_figures
from surefoot.serialization.run_directory import RunDirectory

MAX_UPLOADED_ROWS = 10_000
FIGURE_DPI = 110


class Tracker:
    """The default tracker, which writes each fit's learning curves as CSV files under `logs/`.

    Args:
        directory: The run directory.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.directory = directory

    def create_loggers(self, fit_name: str) -> list[Logger]:
        """Create the Lightning loggers of one fit.

        Args:
            fit_name: The fit's name within the run, such as "model-0".

        Returns:
            The loggers to pass to the Trainer.
        """
        return [CSVLogger(self.directory.path, "logs", fit_name)]

    def publish(self, run: RunResults) -> None:
        """Send the final results to the tracking service, if there is one. Called once per run.

        Args:
            run: The run's metrics and result files.
        """


class TensorBoardTracker(Tracker):
    """Also writes the curves, the final metrics and the figures under `tensorboard/`."""

    @override
    def create_loggers(self, fit_name: str) -> list[Logger]:
        return [*super().create_loggers(fit_name), self._create_tensorboard_logger(fit_name)]

    @override
    def publish(self, run: RunResults) -> None:
        logger = self._create_tensorboard_logger("results")
        logger.log_metrics(run.metrics)
        with use_plot_style():
            for name, figure in plot_run_figures(run).items():
                logger.experiment.add_figure(f"figures/{name}", figure, close=False)
        logger.finalize("success")

    def _create_tensorboard_logger(self, version: str) -> TensorBoardLogger:
        return TensorBoardLogger(
            self.directory.path, "tensorboard", version, default_hp_metric=False
        )


class WandbTracker(Tracker):
    """Also logs the curves and the results to one W&B run.

    Args:
        directory: The run directory.
        wandb_run: The result of `wandb.init`.
        policy: Which of the predictions, the figures and the model may be uploaded.
    """

    def __init__(self, directory: RunDirectory, wandb_run: Any, policy: UploadPolicy) -> None:
        super().__init__(directory)
        self.wandb_run = wandb_run
        self.policy = policy

    @override
    def create_loggers(self, fit_name: str) -> list[Logger]:
        # All fits share the W&B run, so all but "model-0" prefix their metric names.
        prefix = "" if fit_name == "model-0" else fit_name
        wandb_logger = WandbLogger(experiment=self.wandb_run, prefix=prefix)
        return [*super().create_loggers(fit_name), wandb_logger]

    @override
    def publish(self, run: RunResults) -> None:
        media = self._render_figures(run)
        if self.policy.log_rows:
            media["predictions"] = self._build_prediction_table(run)
        else:
            log.info("No rows are sent to W&B. To send them, set logger.log_rows=true.")
        if self.policy.log_model:
            self._log_model()
        else:
            log.info("The model is not sent to W&B. To send it, set logger.log_model=true.")
        self.wandb_run.log(media)
        self.wandb_run.summary.update(run.metrics)

    def _render_figures(self, run: RunResults) -> dict[str, Any]:
        """Return a `wandb.Image` for each figure that the policy allows, by its logged key."""
        from PIL import Image

        wandb = wandb_client.import_wandb()
        images = {}
        with use_plot_style():
            for name, figure in plot_run_figures(run).items():
                if self.policy.allows_figure(name, run.is_classification):
                    png = io.BytesIO()
                    figure.savefig(png, format="png", dpi=FIGURE_DPI)
                    images[f"figures/{name}"] = wandb.Image(Image.open(png))
        return images

    def _build_prediction_table(self, run: RunResults) -> Any:
        wandb = wandb_client.import_wandb()
        table = wandb.Table(dataframe=run.predictions.head(MAX_UPLOADED_ROWS))
        if self.wandb_run.offline:
            # An unbound table becomes an artifact; see `_log_model`.
            table.bind_to_run(self.wandb_run, "predictions", 0)
        return table

    def _log_model(self) -> None:
        """Log the saved model as an artifact, or as plain run files if the run is offline."""
        if self.wandb_run.offline:
            # An artifact records absolute paths, so a copied run directory could not be synced.
            files_directory = Path(self.wandb_run.dir)
            model_copy = shutil.copytree(self.directory.model, files_directory / "model")
            for file in model_copy.rglob("*"):
                self.wandb_run.save(file, files_directory, policy="end", glob=False)
            return
        artifact = wandb_client.import_wandb().Artifact(f"model-{self.wandb_run.id}", "model")
        artifact.add_dir(str(self.directory.model), policy="immutable", skip_cache=True)
        hint = "The model is saved. Finish the run with `surefoot resume`."
        with wandb_client.translate_wandb_errors(hint):
            self.wandb_run.log_artifact(artifact)


def check_logger(config: RunConfig) -> None:
    """Check before training that the configured logger can be used.

    Args:
        config: The run's config.

    Raises:
        SurefootError: If TensorBoard is not installed, the W&B project name is invalid, or an
            online W&B run has no valid login.
    """
    if config.logger.name == "tensorboard" and not find_spec("tensorboard"):
        raise SurefootError("logger=tensorboard needs its package: pip install tensorboard.")
    mode = _get_wandb_mode(config)
    if mode:
        hint = "Fix logger.project. A team name belongs in logger.entity."
        with wandb_client.translate_wandb_errors(hint):
            wandb_client.import_wandb().Settings(project=config.logger.project)
    if mode == "online":
        wandb_client.require_login("or use logger=wandb_offline and `wandb sync` later")


@contextmanager
def open_tracker(config: RunConfig) -> Iterator[Tracker]:
    """Start the configured tracker. A W&B run ends with the block, as failed if the block raises.

    Args:
        config: The run's resolved config.

    Yields:
        The tracker.

    Raises:
        SurefootError: If W&B rejects the run.
    """
    directory = RunDirectory(config.run_dir)
    mode = _get_wandb_mode(config)
    if not mode:
        tracker_class = TensorBoardTracker if config.logger.name == "tensorboard" else Tracker
        yield tracker_class(directory)
        return
    wandb_run = _start_wandb_run(config, mode)
    exit_code = 1
    try:
        yield WandbTracker(directory, wandb_run, UploadPolicy.from_config(config))
        exit_code = 0
    finally:
        wandb_client.finish_run(wandb_run, exit_code)


def _start_wandb_run(config: RunConfig, mode: str) -> Any:
    wandb = wandb_client.import_wandb()
    settings = config.to_dict()
    title = format_run_title(settings)
    grouping_keys = {"method": title, "configuration": format_configuration_name(config)}
    with wandb_client.translate_wandb_errors("Check logger.entity and logger.project."):
        return wandb.init(
            mode=mode,
            project=config.logger.project,
            entity=config.logger.entity,
            group=config.logger.group,
            name=f"{title} · seed {config.seed}",
            config=flatten_config(settings) | grouping_keys,
            dir=config.run_dir,
            reinit="create_new",  # Otherwise the jobs of a sweep merge into one run.
            # Notes and errors on the console may quote the data, so it is never captured.
            settings=wandb.Settings(console="off", finish_timeout_raises=True),
        )


def format_configuration_name(config: RunConfig) -> str:
    """Name a configuration, so that W&B can group the runs that differ only in their seed.

    Args:
        config: A run's config.

    Returns:
        The run's title, its regularization strengths, and six hex digits that hash the settings.
    """
    settings = config.to_dict()
    strengths = [
        f"{key.rpartition('.')[2]}={value:.3g}"
        for key, value in flatten_config(settings).items()
        if key.startswith("regularizer.") and isinstance(value, float)
    ]
    hashed_settings = run_lock.get_result_settings(config.replace_fields(seed=0))
    hashed_text = str(sorted(flatten_config(hashed_settings).items()))
    digest = derive_seed(0, hashed_text) % 16**6
    return " · ".join([format_run_title(settings), *strengths, f"#{digest:06x}"])


def _get_wandb_mode(config: RunConfig) -> str | None:
    """Return "online" or "offline", or None if the run does not use W&B."""
    if config.logger.name == "wandb_offline":
        return "offline"
    if config.logger.name != "wandb":
        return None
    mode = wandb_client.get_mode()
    return None if mode == "disabled" else mode
