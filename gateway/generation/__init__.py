"""The path of a request from its parsed form to its reply, whatever its dialect."""
