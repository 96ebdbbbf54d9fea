"""The gateway: speaks HTTP to clients, and tokens to the queue. It keeps no state of its own."""
