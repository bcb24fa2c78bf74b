"""Measuring layers: workloads, timing, the hardware's floor and stock vLLM's backends."""
