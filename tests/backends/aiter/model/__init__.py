"""AITER on a CPU: its signatures and kernel names from a snapshot, its kernels from a model.

The model follows AITER's source where a caller can go wrong: the byte layouts, the way a tile
finds its expert, what is cleared and what is left unwritten. It says nothing about speed.
"""
