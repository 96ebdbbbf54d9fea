"""A worker on one core and its drafter on another, in two network namespaces with a slow cable.

python -m benchmarks.remote --delays 0 2 20 100 -- --workload chat.jsonl --requests 16

It needs Linux and root. The arguments after `--` go to `paceline bench`.
"""
