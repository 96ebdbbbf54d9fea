"""`paceline pair` and `-md auto`: which draft model pays best for a target, on this machine.

`candidates` lists those worth trying. `recording` has the target answer some prompts once, and
notes each candidate's guesses, while `stopwatch` times passes. `replay` runs the real engine over
that on a simulated clock, so the expected speed-up is that of the planner that will serve.
"""
