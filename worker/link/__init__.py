"""The worker's connection to Redis: jobs and cancels come in, and events go out."""
