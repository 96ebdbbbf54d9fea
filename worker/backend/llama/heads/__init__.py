"""Trained heads on llama.cpp, behind the protocols of `worker.backend.head`."""
