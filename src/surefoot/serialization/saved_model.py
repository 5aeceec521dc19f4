"""Writes and loads a model directory: a JSON manifest and safetensors files.

Loading executes none of the directory's contents, and imports nothing that they name. Each ensemble
member (one network) has a file. A stage is a group of members that share an architecture.
"""

import os
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import nn

from surefoot.backbones.backbone import Backbone
from surefoot.errors import SurefootError
from surefoot.hardware import find_cuda_error
from surefoot.inference.predictor import Predictor
from surefoot.io.atomic import read_json, write_text
from surefoot.preprocessing.arguments import ArgumentsPreprocessor
from surefoot.preprocessing.preprocessors import BuiltinPreprocessor
from surefoot.serialization.backbones import encode_backbone, read_backbone
from surefoot.serialization.manifest import Manifest, StageEntry
from surefoot.serialization.members import encode_member, read_member
from surefoot.serialization.migrations.manifest import migrate_manifest
from surefoot.serialization.neighbors import decode_neighbor_index, encode_neighbor_index
from surefoot.serialization.reference_statistics import (
    decode_reference_statistics,
    derive_reference_statistics,
    encode_reference_statistics,
)
from surefoot.serialization.run_directory import FORMAT_VERSION, RunDirectory, get_member_file_name
from surefoot.serialization.state_file import read_state, write_state
from surefoot.torch_backend.ensemble import Ensemble, Stage

MANIFEST_FILE = "manifest.json"
NEIGHBOR_INDEX_FILE = "neighbours.safetensors"
REFERENCE_STATISTICS_FILE = "summaries.safetensors"


def write_model(predictor: Predictor[Ensemble], directory: Path) -> None:
    """Write a model. The manifest is written last, so a directory that has one is complete.

    Args:
        predictor: The model to write.
        directory: The output directory.

    Raises:
        SurefootError: If a user-defined component has an attribute that cannot be stored.
    """
    assert isinstance(predictor.preprocessor, BuiltinPreprocessor | ArgumentsPreprocessor)
    stage_entries, states = _encode_stages(predictor.backend)
    if predictor.neighbor_index:
        states[NEIGHBOR_INDEX_FILE] = encode_neighbor_index(predictor.neighbor_index)
    states[REFERENCE_STATISTICS_FILE] = encode_reference_statistics(predictor.reference_statistics)
    for file_name, state in states.items():
        write_state(directory / file_name, state)
    manifest = Manifest(
        format=FORMAT_VERSION,
        preprocessor=predictor.preprocessor,
        exchangeable=predictor.is_exchangeable,
        grouped=predictor.is_grouped,
        calibration_notes=list(predictor.calibration_notes),
        neighbour_index=NEIGHBOR_INDEX_FILE if predictor.neighbor_index else None,
        summaries=REFERENCE_STATISTICS_FILE,
        task=predictor.task,
        aggregator=predictor.backend.aggregator,
        calibration=predictor.calibration,
        stages=stage_entries,
        checksums={file_name: _compute_checksum(directory / file_name) for file_name in states},
    )
    write_text(directory / MANIFEST_FILE, manifest.model_dump_json(indent=1) + "\n")


def load(
    directory: str | os.PathLike[str],
    device: torch.device | str = "cpu",
    model: nn.Module | None = None,
) -> Predictor[Ensemble]:
    """Load a trained model, from this release or any earlier one.

    Loading executes no code from the directory. If the model uses a class of your own, such as a
    network or a head, import its module first.

    Args:
        directory: The directory of a finished run, or one that `Predictor.save` wrote.
        device: The device to run the networks on, such as "cpu" or "cuda".
        model: For a predictor that came from `calibrate`, an instance of your model's class. It
            need not be trained: the saved weights are loaded into a copy of it.

    Returns:
        The predictor.

    Raises:
        SurefootError: If the directory has no model, the model is damaged or has a newer format,
            a class that it needs is not imported, or the CUDA device is unavailable.
    """
    root = Path(directory).expanduser()
    model_directory = root if (root / MANIFEST_FILE).exists() else RunDirectory(root).model
    if not (model_directory / MANIFEST_FILE).exists():
        raise SurefootError(
            f"{root} contains no model/{MANIFEST_FILE}. Pass the directory of a finished run."
        )
    if torch.device(device).type == "cuda":
        cuda_error = find_cuda_error(torch.device(device))
        if cuda_error:
            raise SurefootError(
                f"The device is {device}, but {cuda_error}. To use the CPU, set the device to cpu."
            )
    try:
        return _read_model(model_directory, device, model)
    except (OSError, ValueError, KeyError, TypeError) as error:
        first_line = str(error).partition("\n")[0]
        raise SurefootError(
            f"The model in {model_directory} is damaged ({type(error).__name__}: {first_line}). "
            "Copy it again."
        ) from error


def _encode_stages(ensemble: Ensemble) -> tuple[list[StageEntry], dict[str, dict[str, Any]]]:
    """Return each stage's manifest entry, and the state to write to each file name."""
    entries = []
    states = {}
    backbone_files: dict[Backbone, str] = {}  # A backbone that stages share is stored once.
    for stage in ensemble.stages:
        backbone_file = None
        if stage.backbone:
            backbone_file = backbone_files.setdefault(
                stage.backbone, f"{stage.name}-backbone.safetensors"
            )
            if backbone_file not in states:
                states[backbone_file] = encode_backbone(stage.backbone)
        member_files = []
        for index, member in enumerate(stage.members):
            member_file = get_member_file_name(stage.name, index)
            states[member_file] = encode_member(member)
            member_files.append(member_file)
        entries.append(StageEntry(name=stage.name, members=member_files, backbone=backbone_file))
    return entries, states


def _read_model(
    directory: Path, device: torch.device | str, model: nn.Module | None
) -> Predictor[Ensemble]:
    manifest = _read_manifest(directory)
    ensemble = _read_ensemble(directory, manifest, device, model)
    neighbor_index = None
    if manifest.neighbour_index:
        neighbor_index = decode_neighbor_index(read_state(directory / manifest.neighbour_index))
    if manifest.summaries:
        statistics = decode_reference_statistics(read_state(directory / manifest.summaries))
    else:
        statistics = derive_reference_statistics(ensemble.first_member.paths)
    return Predictor(
        ensemble,
        manifest.calibration,
        manifest.preprocessor,
        is_exchangeable=manifest.exchangeable,
        is_grouped=manifest.grouped,
        reference_statistics=statistics,
        calibration_notes=manifest.calibration_notes,
        neighbor_index=neighbor_index,
        writer=write_model,
    )


def _read_manifest(directory: Path) -> Manifest:
    """Read and migrate the manifest, and verify the checksums of the files that it lists."""
    stored = read_json(directory / MANIFEST_FILE)
    if stored["format"] > FORMAT_VERSION:
        raise SurefootError(
            f"The model in {directory} has format {stored['format']}, and this version of Surefoot "
            f"reads formats up to {FORMAT_VERSION}. Upgrade Surefoot."
        )
    manifest = Manifest.model_validate(migrate_manifest(stored))
    for file_name, checksum in manifest.checksums.items():
        if _compute_checksum(directory / file_name) != checksum:
            raise ValueError(f"{file_name} does not match its checksum")
    return manifest


def _read_ensemble(
    directory: Path, manifest: Manifest, device: torch.device | str, model: nn.Module | None
) -> Ensemble:
    backbone_files = {entry.backbone for entry in manifest.stages if entry.backbone}
    backbones = {name: read_backbone(directory / name).to(device) for name in backbone_files}
    stages = []
    for entry in manifest.stages:
        members = [
            read_member(directory / name, manifest.task, device, model) for name in entry.members
        ]
        backbone = backbones[entry.backbone] if entry.backbone else None
        stages.append(Stage(entry.name, members, backbone))
    return Ensemble(manifest.task, stages, manifest.aggregator)


def _compute_checksum(file: Path) -> str:
    return xxhash.xxh3_128_hexdigest(file.read_bytes())
