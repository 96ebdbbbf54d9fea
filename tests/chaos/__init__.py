"""A fleet of real processes under random faults, with a scripted model whose text is known.

python -m tests.chaos --requests 2000 --faults 100 --seed 1
"""
