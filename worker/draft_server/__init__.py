"""`paceline drafter`: a draft model that works for workers on other machines.

For each request, a `tree` holds its guesses and says which are worth making next, and `lanes` hold
the KV of its branches. The `engine` batches all requests, and the `process` joins it to Redis.
"""
