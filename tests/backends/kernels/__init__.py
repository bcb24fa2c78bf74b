"""What our own kernels must all do. Without a GPU, Triton's run these tests in its interpreter."""
