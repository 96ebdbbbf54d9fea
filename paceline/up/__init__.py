"""`paceline up`: Redis, a gateway and workers on one machine, under one supervisor."""
