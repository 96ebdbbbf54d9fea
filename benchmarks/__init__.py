"""Measures the figures in docs/performance.md. None of this is shipped."""
