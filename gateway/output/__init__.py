"""The structure of a reply: reasoning, tool calls and JSON.

`grammar` writes what the worker holds a reply to, and with it the `syntax` by which the `parser`
splits that reply's text.
"""
