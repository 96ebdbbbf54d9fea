"""Turns a model reference into a GGUF file on this machine."""
