"""Tests the HTML report of a run."""

import re
import shutil

import pytest

from surefoot.data.bundled import Digits
from surefoot.data.module import Examples
from surefoot.report.run_page import write_report
from surefoot.serialization.run_directory import RunDirectory

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("render_figures"),
    pytest.mark.filterwarnings("error:constrained_layout"),
]


@pytest.mark.parametrize(
    ("fixture_name", "expected_texts"),
    [
        ("digits_run", ["Reliability diagram", "Good and bad paths", "Feature visualization"]),
        ("diabetes_run", ["Prediction intervals", "Risk–coverage curve"]),
        ("cascade_run", ["original good", "Average of all members", "Loss (stage model2)"]),
    ],
)
def test_write_report_builds_self_contained_page_from_result_files(
    fixture_name, expected_texts, request, tmp_path
):
    run = request.getfixturevalue(fixture_name)
    directory = RunDirectory(shutil.copytree(run.directory.path, tmp_path / "copy"))
    shutil.rmtree(directory.model)
    directory.report.unlink()

    write_report(directory, run.metrics)

    page = directory.report.read_text(encoding="utf-8")
    for text in [*expected_texts, "Cluster paths", "Number of clusters", "for a target of 90%"]:
        assert text in page
    assert not re.search(r'(href|src)="(?!#|data:)', page)
    assert "<script" not in page
    assert str(run.directory.path) not in page


def test_write_report_does_not_interpret_labels_as_html_math_or_missing(train, monkeypatch):
    original_read = Digits.read

    def read_with_special_labels(self):
        examples = original_read(self)
        labels = [f"<b>$\\x^{digit}$" for digit in range(9)] + ["NA"]
        return Examples(examples.inputs, examples.targets, labels)

    monkeypatch.setattr(Digits, "read", read_with_special_labels)
    run = train()
    page = run.directory.report.read_text(encoding="utf-8")
    assert "&lt;b&gt;$\\x^0$" in page
    assert "<b>$" not in page
    assert "NA" in set(run.predictions.prediction)
