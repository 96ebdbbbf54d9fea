"""Measurements that need a running Paceline. None of this is shipped."""
