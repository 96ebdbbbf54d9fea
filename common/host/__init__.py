"""The machine that a process runs on: its memory, its cores and its name."""
