"""Which processes make a call together, and their connection."""
