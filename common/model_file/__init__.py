"""Reads what a GGUF file says about its model: the header, the shards and the vocabulary."""
