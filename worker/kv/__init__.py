"""A model's KV cache: the pool of cells, the prompt cache on top, and its tier in host memory."""
