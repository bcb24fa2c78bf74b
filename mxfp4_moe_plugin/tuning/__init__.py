"""Measuring layers: workloads, timing, the floor, stock vLLM's backends and the tuner."""
