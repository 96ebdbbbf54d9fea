"""`paceline bench`: times OpenAI-compatible servers on one workload, interleaved."""
