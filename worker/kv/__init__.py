"""A model's KV memory: its accounts, the prefix cache on top, and its tier in host memory."""
