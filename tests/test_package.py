"""The package's public names and its version."""

from importlib.metadata import version

import pytest

import surefoot


def test_dir_lists_every_public_name():
    assert dir(surefoot) == sorted(surefoot.__all__)
    assert all(getattr(surefoot, name).__name__ == name for name in dir(surefoot))


@pytest.mark.parametrize(
    ("arguments", "expected"), [([], "recalibrate"), (["--version"], version("surefoot"))]
)
def test_cli_prints_help_without_arguments_and_version_on_request(
    run_cli, capsys, arguments, expected
):
    with pytest.raises(SystemExit, match="0"):
        run_cli(*arguments)
    assert expected in capsys.readouterr().out
