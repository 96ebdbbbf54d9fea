"""Loads a real gateway and Redis through workers that keep a set pace and compute nothing.

python -m benchmarks.load [CASE ...]
"""
