"""Calls and inspects arbitrary torch models: batch parsing, hooks, tracing, axes and masks."""
