"""The structure of a reply: reasoning, tool calls and JSON.

`grammar` writes the grammar that constrains a worker's sampling, and with it the `syntax` by which
the `parser` splits the generated text.
"""
