"""Keeps a trained head in step with its target. `drafters/head.py` drafts with it."""
