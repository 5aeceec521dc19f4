"""Tests the layout of the Sankey diagram of cluster paths."""

import pandas as pd
import pytest

from surefoot.report import flow


def test_ribbons_fill_their_nodes_without_overlap():
    rows = [[0, 0, 0, 0.3], [0, 0, 1, 0.1], [0, 1, 1, 0.35]]
    flows = pd.DataFrame(rows, columns=["layer", "source", "target", "height"])
    ribbons = flow._build_ribbons(flows, flow._arrange_nodes(flows, output_order=[1, 0]))
    start_tops = [ribbon.vertices[0, 1] for ribbon in ribbons]
    end_tops = [ribbon.vertices[3, 1] for ribbon in ribbons]
    assert start_tops == pytest.approx([0.7, 0.6, 0])
    assert end_tops == pytest.approx([0.7, 0.35, 0])
