"""`paceline check`: tests and measures a machine on models of random weights."""
