"""Reads what a GGUF file says about its model: header, shards, vocabulary, kind and heads."""
