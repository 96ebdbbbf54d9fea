"""Decides how much drafting and verifying pays."""
