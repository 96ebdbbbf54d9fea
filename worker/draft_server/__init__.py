"""`paceline drafter`: a draft model that works for workers on other machines.

For each request, a `tree` holds the draft tokens and says which node to expand next, and
`sequences` holds the KV of its branches. The `engine` batches all requests, and the `process` joins
it to Redis. The worker's end is `speculation/drafters/remote.py`.
"""
