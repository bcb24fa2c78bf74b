"""The vLLM adapter. Importing this package, or `plugin`, imports neither vLLM nor torch."""
