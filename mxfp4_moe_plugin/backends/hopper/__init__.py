"""CUDA C++ kernels for sm_90a, compiled by NVRTC with the layer's shape as constants."""
