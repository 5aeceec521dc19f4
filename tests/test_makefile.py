"""Tests of the Makefile's Python version check."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[1]


def test_makefile_python_versions_match_requires_python():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    candidates = [f"3.{minor}" for minor in range(30)]
    expected_versions = list(SpecifierSet(project["requires-python"]).filter(candidates))

    assignment = re.search("PYTHONS := (.*)", (ROOT / "Makefile").read_text("utf-8"))

    assert assignment[1].split(", ") == expected_versions


def test_makefile_rejects_unsupported_python_before_creating_virtual_environment(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    command = ["make", "run", f"PYTHON={sys.executable}", "PYTHONS=4.1, 4.2"]

    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert process.returncode != 0
    assert not (tmp_path / ".venv").exists()
    assert "supports Python 4.1, 4.2" in process.stderr
    assert "make run PYTHON=python4.2" in process.stderr
