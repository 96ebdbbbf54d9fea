"""A request while a worker holds it: its state, its tokens and its reply's text."""
