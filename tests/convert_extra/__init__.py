"""Tests that need PyTorch and transformers, which `make test` does not install."""
