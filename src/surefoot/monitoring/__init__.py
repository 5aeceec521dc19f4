"""Tests of a new batch: drift detection, and audits of a guarantee and of its assumptions."""
