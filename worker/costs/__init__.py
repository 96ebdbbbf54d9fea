"""What a pass costs on this machine: measured at start-up, and corrected by every live pass."""
