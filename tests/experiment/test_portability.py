"""Windows shells and code pages, Python 3.14, and the public API of W&B."""

import argparse
import ast
import io
import platform
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import surefoot
from surefoot.experiment.process import quote_path

LABELS = ["Größe €", "한국어 🙂"]  # Each code page lacks some of these characters.


@pytest.mark.parametrize(
    ("system", "path", "expected"),
    [
        ("Windows", r"C:\Users\O'Neil\R&D runs", '"C:\\Users\\O\'Neil\\R&D runs"'),
        ("Linux", "/data/R&D runs", "'/data/R&D runs'"),
    ],
)
def test_quote_path_matches_platform_shell(system, path, expected, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: system)
    assert quote_path(path) == expected


@pytest.mark.parametrize("encoding", ["cp932", "cp1252"])
def test_commands_print_to_legacy_code_page(encoding, run_cli, tmp_path, monkeypatch):
    values = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"높이": values, "label": np.where(values > 0, *LABELS)})
    frame.to_csv(tmp_path / "표.csv", index=False)
    frame.assign(높이=values + 9).to_csv(tmp_path / "shifted.csv", index=False)
    stdout = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)

    dataset = ["dataset=table", "dataset.path=표.csv", "dataset.target=label"]
    model = ["model=mlp", "model.hidden=[8]", "trainer.max_epochs=1", "analysis=none"]
    run_cli("train", *dataset, *model, "run_dir=run")
    with pytest.raises(SystemExit, match=r"^3$"):
        run_cli("evaluate", "run", "shifted.csv")

    output = stdout.buffer.getvalue().decode(encoding)
    assert output.startswith(r"\ud45c.csv | mlp | ")
    assert r"\ub192\uc774" in output


def test_train_help_leaves_argparse_validation_unchanged(run_cli):
    expected = getattr(argparse.ArgumentParser, "_check_help", None)
    with pytest.raises(SystemExit, match=r"^0$"):
        run_cli("train", "--help")
    assert getattr(argparse.ArgumentParser, "_check_help", None) is expected


@pytest.mark.slow
def test_source_imports_no_wandb_submodule():
    modules = set()
    for file in Path(surefoot.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                modules.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module or "")
    assert {name for name in modules if name.partition(".")[0] == "wandb"} == {"wandb"}
