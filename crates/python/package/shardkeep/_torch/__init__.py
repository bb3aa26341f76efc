"""The handlers for torch and for libraries built on it, imported once the program has torch."""
