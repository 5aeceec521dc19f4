"""The built wheel is complete: it trains without the source checkout."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]


def test_wheel_trains_outside_the_checkout(start_process, tmp_path):
    build = ["-m", "hatchling", "build", "--target=wheel", f"--directory={tmp_path}"]
    subprocess.run([sys.executable, *build], cwd=REPOSITORY, check=True, capture_output=True)
    site_directory = tmp_path / "a" / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site_directory)
    # A run with this seed has read the wheel's conf/, and not the checkout's.
    config_file = site_directory / "surefoot/conf/config.yaml"
    config_file.write_text(config_file.read_text().replace("seed: 0", "seed: 77"))

    python_path = os.pathsep.join([str(site_directory), os.environ.get("PYTHONPATH", "")])
    process = start_process("train", "trainer.max_epochs=1", PYTHONPATH=python_path)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert "seed 77" in output, output
    assert output.rstrip().endswith("report.html"), "a library printed something at exit"
