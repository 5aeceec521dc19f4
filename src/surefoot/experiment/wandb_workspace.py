"""Implements `surefoot dashboard`: a W&B workspace for the runs that `logger=wandb` logs."""

from typing import Any

from surefoot.errors import SurefootError
from surefoot.experiment import wandb_client

# The metrics to show as bar plots, by section title. "accepted" means that the model did not
# abstain, and "good" that a row's path through the layers' activation clusters is reliable.
BAR_PLOT_METRICS = {
    "Results": ["test/accuracy", "test/rmse", "test/nll", "time/fit_s"],
    "Calibration and abstention": [
        "test/accepted_share",
        "test/accepted_error",
        "test/coverage",
        "test/ece",
    ],
    "Cluster paths": ["paths/good_share", "paths/good_accuracy", "paths/softmax_accuracy"],
}
CURVE_METRICS = ["train/loss", "val/loss", "val/error"]
# The flow of rows between clusters, the calibration, and the clusters' mean images.
FIGURE_KEYS = ["figures/flow", "figures/trust", "figures/means"]


def build_workspace(entity: str, project: str) -> Any:
    """Build the workspace without contacting the server.

    Args:
        entity: The W&B user or team.
        project: The W&B project.

    Returns:
        An unsaved `wandb_workspaces` workspace, which groups runs that differ only in their seed.
    """
    from wandb_workspaces import workspaces
    from wandb_workspaces.reports.v2 import BarPlot, LinePlot, MediaBrowser

    section_panels: dict[str, list[Any]] = {
        title: [BarPlot(title=metric, metrics=[metric]) for metric in metrics]
        for title, metrics in BAR_PLOT_METRICS.items()
    }
    # In an ensemble, each `Trainer.fit` call logs under its own prefix, as in model1-0-train/loss.
    section_panels["Training"] = [
        LinePlot(title=metric, x="trainer/global_step", metric_regex=f"(^|-){metric}$")
        for metric in CURVE_METRICS
    ]
    section_panels["Figures"] = [MediaBrowser(media_keys=[key]) for key in FIGURE_KEYS]
    sections = [
        workspaces.Section(name=title, panels=panels, is_open=True)
        for title, panels in section_panels.items()
    ]
    return workspaces.Workspace(
        name="Surefoot",
        entity=entity,
        project=project,
        sections=sections,
        runset_settings=workspaces.RunsetSettings(groupby=[workspaces.Config("configuration")]),
    )


def save_workspace(project_path: str) -> str:
    """Save the workspace in a W&B project.

    Args:
        project_path: The project, as "ENTITY/PROJECT".

    Returns:
        The workspace's URL.

    Raises:
        SurefootError: If `project_path` is malformed, W&B is not online, the user is not logged
            in, or the server rejects the request.
    """
    entity, _, project = project_path.partition("/")
    if not entity or not project:
        raise SurefootError(f"Name the W&B project as ENTITY/PROJECT, not {project_path!r}.")
    mode = wandb_client.get_mode()
    if mode != "online":
        raise SurefootError(f"W&B is set to {mode}. Unset WANDB_MODE, or run `wandb online`.")
    wandb_client.require_login()
    with wandb_client.translate_wandb_errors(f"Check that the project {project_path} exists."):
        return build_workspace(entity, project).save().url
