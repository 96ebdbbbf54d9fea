"""`paceline pair` and `-md auto`: finds the fastest draft model or trained head for a target.

`candidates` lists those worth trying. `recording` has the target answer some prompts once, and
notes each candidate's draft tokens, while `stopwatch` times passes. `ranking` replays that through
the real engine on a simulated clock, so the predicted speed-up is that of the real planner.
`head_recording` records a head.
"""
