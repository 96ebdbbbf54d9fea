"""Picks tokens from logits, with noise that depends only on the seed and the position."""
