"""An ensemble of torch networks, grouped in stages. A single network is an ensemble of one.

A *member* is one network of the ensemble. A *stage* is a group of members that share an
architecture and are trained together; most models have one. A member's *cluster paths* assign a row
to a k-means cluster in each layer, and a path is *good* if the member is reliable on such rows.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from surefoot.backbones.backbone import Backbone
from surefoot.backbones.feature_cache import extract_features
from surefoot.ensembles.aggregators import Aggregator, Average
from surefoot.explain.neighbors import PathTrace
from surefoot.inference.backend import compute_ensemble_output
from surefoot.introspection.probing import get_model_device
from surefoot.io.chunks import Features
from surefoot.outputs import EnsembleOutput, MemberOutput
from surefoot.task import Task
from surefoot.torch_backend.member import Member
from surefoot.torch_backend.neighbors import trace_rows
from surefoot.torch_backend.pickling import offload_to_cpu, restore_devices
from surefoot.torch_backend.stacked_forward import StackedForward


@dataclass(frozen=True)
class Stage:
    """The members of an ensemble that have one architecture.

    Attributes:
        name: The name of the stage in the run's files and report.
        members: The trained members.
        backbone: The frozen feature extractor that precedes the members, if there is one.
    """

    name: str
    members: Sequence[Member]
    backbone: Backbone | None = None


@dataclass(frozen=True)
class Ensemble:
    """Runs the members for a predictor, as its `Backend`. Features may be tensors or NumPy arrays.

    Attributes:
        task: Classification, with its class labels, or regression.
        stages: The members, grouped by architecture.
        aggregator: The rule that combines the members' outputs.
    """

    task: Task
    stages: Sequence[Stage]
    aggregator: Aggregator

    @property
    def first_member(self) -> Member:
        """The member that provides the out-of-distribution (OOD) scores and the explanations."""
        return self.stages[0].members[0]

    @property
    def stage_sizes(self) -> list[int]:
        """The number of members in each stage."""
        return [len(stage.members) for stage in self.stages]

    @property
    def ood_reasons(self) -> Sequence[str]:
        """For each OOD score, the message for a row that the model abstains on because of it."""
        return self.first_member.ood_score.reasons(self.first_member.paths)

    def compute_features(
        self, inputs: Features, extract: Callable[[Backbone, Tensor], Tensor] = extract_features
    ) -> list[Features]:
        """Apply each stage's backbone. A backbone that several stages share runs once.

        Args:
            inputs: The preprocessed rows.
            extract: Computes a backbone's features for `inputs`.

        Returns:
            The features of each stage; `inputs` itself for a stage without a backbone.
        """
        backbones = {stage.backbone for stage in self.stages}
        features_by_backbone = {
            backbone: extract(backbone, inputs) if backbone else inputs for backbone in backbones
        }
        return [features_by_backbone[stage.backbone] for stage in self.stages]

    def compute_output(
        self,
        features: Sequence[Features],
        input_warnings: np.ndarray | str = "",
        score_ood: bool = True,
    ) -> EnsembleOutput:
        """Run the members that the aggregator needs, and combine their outputs.

        Args:
            features: For each stage, its input features. All describe the same rows.
            input_warnings: The preprocessor's warnings, which are copied to the result.
            score_ood: Whether to compute the OOD scores.

        Returns:
            The uncalibrated output.
        """
        return compute_ensemble_output(self, features, input_warnings, score_ood)

    def run_member(
        self, stage: int, member: int, features: Features, *, trace: bool, score_ood: bool
    ) -> MemberOutput:
        """Run one member.

        Args:
            stage: The index of the stage.
            member: The index of the member in its stage.
            features: The rows' features for that stage.
            trace: Whether to determine which rows are on good cluster paths.
            score_ood: Whether to compute the OOD scores.

        Returns:
            Its decoded outputs, standard deviations, good-path mask and OOD scores.
        """
        selected_member = self.stages[stage].members[member]
        return selected_member.compute_output(_to_torch(features), trace, score_ood)

    def run_stacked(
        self, features: Features, *, score_ood: bool
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Run all members in one batched forward pass, if the ensemble allows it.

        Args:
            features: The input features of the first stage, with at least one row.
            score_ood: Whether to compute the OOD scores.

        Returns:
            The outputs `[members, N, outputs]` and the OOD scores `[N, scores]`, or None if the
            members must run one at a time.
        """
        if self._stacked_forward is None:
            return None
        return self._stacked_forward(_to_torch(features), score_ood)

    def assign_clusters(self, features: Features) -> list[tuple[str, np.ndarray]]:
        """Find the rows' clusters in each layer of the first member.

        Args:
            features: The input features of the first stage, `[N, ...]`.

        Returns:
            Each layer's name and cluster indices `[N]`; an empty list without cluster paths.
        """
        paths = self.first_member.paths
        if paths is None:
            return []
        clusters = paths.transform(_to_torch(features)).cpu().numpy()
        return list(zip(paths.names, clusters.T, strict=True))

    def trace_paths(self, features: Features, basis: np.ndarray) -> PathTrace | None:
        """Trace rows through the first member's cluster paths.

        Args:
            features: The input features of the first stage, `[N, ...]`.
            basis: Projects the last hidden layer for the nearest-neighbor search,
                `[units, dimensions]`.

        Returns:
            The rows' clusters, path statistics and projections; None without cluster paths.
        """
        paths = self.first_member.paths
        if paths is None:
            return None
        return trace_rows(paths, _to_torch(features), basis)

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields with all tensors on the CPU, so that unpickling needs no GPU."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        networks = [member.network for stage in self.stages for member in stage.members]
        backbones = [stage.backbone for stage in self.stages if stage.backbone]
        if all(get_model_device(module).type == "cpu" for module in [*networks, *backbones]):
            return state
        return offload_to_cpu(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(restore_devices(state))

    @cached_property
    def _stacked_forward(self) -> StackedForward | None:
        # Only an average without early exit runs every member on every row.
        if not isinstance(self.aggregator, Average) or self.aggregator.exit_margins:
            return None
        return StackedForward.from_members(self.stages[0].members)


def _to_torch(features: Features) -> Features:
    """Wrap a NumPy array in a tensor without copying it. Return other features unchanged."""
    return torch.from_numpy(features) if isinstance(features, np.ndarray) else features
