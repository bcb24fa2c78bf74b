"""Weight layouts. Each owns its byte order, which depends on shapes and never on values."""
