"""Guesses at the next tokens, for the target to verify. Nothing here can change a reply.

`lookup` and the `draft_model` fill a `proposal`, `acceptance` learns how far to trust them, the
`planner` has `search` find how much drafting and verifying pays, and the `speculator` runs a step.
"""
