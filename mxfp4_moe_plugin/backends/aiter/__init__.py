"""gfx950, through AITER's public stage functions. AITER itself is imported only when needed."""
