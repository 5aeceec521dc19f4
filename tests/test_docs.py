"""Tests that the examples in the README and the manual run, and that their links resolve.

Blocks fenced as `sh` or `python` are executed on small data sets. Blocks fenced as `text` are not.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL_PAGES = sorted(ROOT.glob("docs/*.md"))
PAGES = [README, *MANUAL_PAGES]

CODE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
LOCAL_LINK = re.compile(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)

PAGES_WITH_CODE = [page for page in PAGES if CODE_BLOCK.search(page.read_text("utf-8"))]
INSTALLATION_PROGRAMS = ("make", "pip", "source")


def get_page_name(page):
    return page.stem


def list_anchors(page):
    """Return the anchors of the headings in `page`, as a git host generates them."""
    headings = HEADING.findall(page.read_text("utf-8"))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def list_linked_files(page):
    links = LOCAL_LINK.findall(page.read_text("utf-8"))
    return {(page.parent / path).resolve() for path, _ in links if path}


def parse_commands(shell_code):
    """Return the arguments of each `surefoot` or `python run.py` command in `shell_code`."""
    commands = []
    for line in shell_code.splitlines():
        match shlex.split(line, comments=True):
            case ["surefoot", *arguments]:
                commands.append(arguments)
            case ["python", "run.py", *overrides]:
                commands.append(["train", *overrides])
            case [program, *_] if program not in INSTALLATION_PROGRAMS:
                pytest.fail(f"Cannot execute the documented command {line!r}.")
    return commands


def shrink_training_command(arguments, transfer_overrides):
    """Return `arguments` with overrides for a short, offline run on the CPU."""
    arguments = [argument.replace("seed=0,1,2", "seed=0,1") for argument in arguments]
    arguments += ["trainer=cpu", "trainer.max_epochs=2", "data_dir=data"]
    if "dataset=mnist" in arguments or "dataset=cifar10" in arguments:
        digits_config = yaml.safe_load((ROOT / "conf/dataset/digits.yaml").read_text("utf-8"))
        arguments.append(f"dataset._target_={digits_config['_target_']}")
    if "dataset=mnist" in arguments:
        arguments.append("model.hidden=[32,32]")
    if "dataset=cifar10" in arguments or "dataset=image_folder" in arguments:
        arguments += [override for override in transfer_overrides if override != "model=transfer"]
    return arguments


@pytest.fixture
def example_files(houses, photos, tmp_path):
    """Write the input files that the examples refer to."""
    houses.to_csv(tmp_path / "houses.csv", index=False)
    houses.drop(columns="price").head().to_csv(tmp_path / "new_houses.csv", index=False)
    houses.assign(area=houses["area"] + 40).to_csv(tmp_path / "sold_since.csv", index=False)
    shutil.copytree(photos, tmp_path / "photos")


@pytest.fixture(scope="module")
def cached_run_directories():
    """Map the arguments of each finished training command to its run directory."""
    return {}


@pytest.fixture
def run_command(run_cli, transfer_overrides, cached_run_directories, tmp_path):
    """Return a function that runs a documented command in `tmp_path`.

    Several pages start with the same training command. It runs once, and later pages get a copy
    of its run directory.
    """

    def run_command(arguments):
        if arguments[0] != "train":
            run_cli(*arguments)
            return
        overrides = dict(argument.split("=", 1) for argument in arguments if "=" in argument)
        cache_key = tuple(arguments)
        if cache_key in cached_run_directories:
            shutil.copytree(cached_run_directories[cache_key], tmp_path / overrides["run_dir"])
            return
        run_cli(*shrink_training_command(arguments, transfer_overrides))
        if "run_dir" in overrides:
            cached_run_directories[cache_key] = tmp_path / overrides["run_dir"]

    return run_command


@pytest.mark.slow
@pytest.mark.usefixtures("example_files")
@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=get_page_name)
def test_page_examples_run_in_order(page, run_command, tmp_path):
    for language, code in CODE_BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            exec(code, {})
            continue
        for arguments in parse_commands(code):
            output_name = "predictions.csv" if arguments[0] == "predict" else "report.html"
            previous_outputs = set(tmp_path.rglob(output_name))

            run_command(arguments)

            new_outputs = set(tmp_path.rglob(output_name)) - previous_outputs
            assert new_outputs, f"{shlex.join(arguments)} wrote no {output_name}"


@pytest.mark.parametrize("page", PAGES, ids=get_page_name)
def test_page_links_resolve_to_files_and_headings(page):
    for path, anchor in LOCAL_LINK.findall(page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert anchor in list_anchors(target)


@pytest.mark.parametrize("contents_page", [README, ROOT / "docs/index.md"], ids=get_page_name)
def test_table_of_contents_links_to_every_manual_page(contents_page):
    expected_pages = {page.resolve() for page in MANUAL_PAGES if page != contents_page}

    assert expected_pages - list_linked_files(contents_page) == set()
