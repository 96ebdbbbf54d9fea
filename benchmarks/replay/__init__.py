"""Replays recorded replies through the real engine on a simulated clock, to tune in seconds.

python -m benchmarks.replay.record traces.json --workload prompts.jsonl
python -m benchmarks.replay.simulate traces.json --clients 1 4

`gpus` and `heads` need no recording: they invent their devices and replies.
"""
