"""The Prometheus metrics of this gateway and of the fleet."""
