"""Serves a model that embeds or reranks, in place of the engine that generates."""
