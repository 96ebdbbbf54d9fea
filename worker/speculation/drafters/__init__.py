"""The sources of draft tokens. `engine/assembly.py` lists those that a worker runs."""
