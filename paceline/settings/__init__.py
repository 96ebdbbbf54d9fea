"""Every setting of every command, spelt as in llama-server where that has the same one.

A setting is a field of a dataclass in this package, whose docstring heads its section of
docs/settings.md. `flags` derives the rest from that field.
"""
