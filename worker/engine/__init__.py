"""The step that serves all slots: plan a batch, run the target once, and commit what it accepts."""
