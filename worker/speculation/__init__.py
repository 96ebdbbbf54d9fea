"""Guesses at the next tokens, for the target to verify. Nothing here can change a reply.

`lookup`, `forced` text, the `draft_model` and `remote` drafters fill a `proposal`, and `acceptance`
learns how far to trust them. The `planner` has `search` find how much drafting, waiting and
verifying pays, and the `speculator` runs a step.
"""
