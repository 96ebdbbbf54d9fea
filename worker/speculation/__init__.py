"""Proposes draft tokens for the target to verify. Nothing here can change a reply's text.

Start at `drafters/base.py`, which says what a drafter is. In each step the `speculator` gathers the
drafters' tokens into one `proposal` for each slot, and asks the planner in `planning/` how much
drafting and verifying is worth its time.
"""
