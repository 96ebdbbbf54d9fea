"""Measures the CPU kernels against the machine's limits, and against llama.cpp's own.

python -m benchmarks.kernels products    GB/s and multiply-adds a second, by type and tokens
python -m benchmarks.kernels passes      whole passes of a model, by tokens and context
python -m benchmarks.kernels quality     the KL divergence from llama.cpp's kernels
python -m benchmarks.kernels loading     the time and peak memory of loading a model
"""
