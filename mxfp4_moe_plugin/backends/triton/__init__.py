"""The layer in Triton, for every GPU that has no backend of its own."""
