"""Runs models: the protocol that the engine sees, and llama.cpp with our kernels behind it."""
