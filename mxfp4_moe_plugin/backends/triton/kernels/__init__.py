"""The device code. Importing any of these modules imports Triton.

A pair is one slot of one token. Sorting the local pairs by expert gives the rows, and a block is
up to BLOCK_M rows of one expert. Names in capitals are compile-time constants.
"""
