"""A model's KV memory: its accounts, the prompt cache on top, and its tier in host memory."""
