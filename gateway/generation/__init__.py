"""The path of a request from its parsed form to its reply, whatever its dialect.

`submitter` queues it, `relay` brings its events, `reply` and `streams` turn them into output, and
`records` finds it again by its id. `service` builds these parts.
"""
