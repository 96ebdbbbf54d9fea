"""Replays recorded replies through the real engine on a simulated clock, with no model."""
