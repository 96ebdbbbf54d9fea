"""Defaults that a setting shares with the code that it configures."""

WORKER_LEASE_SECONDS = 1.6
STALL_SECONDS = 60
# An ended request can be looked up for this long, and its id stays taken, by default.
RETENTION_SECONDS = 300
# Sampling values that neither the request, the gateway's flags nor the model's file sets.
FALLBACK_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
DRY_BREAKERS = ("\n", ":", '"', "*")
MAX_DRY_BREAKERS = 64
