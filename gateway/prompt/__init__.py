"""Turns messages or text into token ids, and decodes images, in child processes."""
