"""The path of a request from its parsed form to its reply, whatever its dialect.

`catalog` finds its model, `preprocessor` makes its jobs, and `submitter` queues them. `relay`
brings their events, `reply` and `streams` turn those into output, and `records` finds the request
again by its id. `service` builds these parts.
"""
