"""The defaults that both a setting and the part behind it have."""

WORKER_LEASE_SECONDS = 1.6
STALL_SECONDS = 60
# An ended request can be looked up for this long, and its id stays taken, unless it says otherwise.
RETENTION_SECONDS = 300
# For what neither the request, the gateway's flags nor the model's file sets.
FALLBACK_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
