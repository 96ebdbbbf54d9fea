"""Chooses a placement and a context for the free memory. It is pure: sizes come from a `Sizer`."""
