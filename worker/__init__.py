"""The worker: schedules requests over slots, speculates, and runs llama.cpp."""
