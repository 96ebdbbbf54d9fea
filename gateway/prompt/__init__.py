"""Turns messages or text into token ids, in child processes."""
