"""Guesses at the next tokens, for the target to verify. Nothing here can change a reply.

A `drafter` makes proposals, `acceptance` learns how far to trust them, the `planner` decides how
much drafting and verifying pays, and the `speculator` runs the three for a step.
"""
