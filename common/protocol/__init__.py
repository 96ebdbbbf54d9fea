"""What gateways, workers and drafters agree on: messages, the model card and their defaults."""
