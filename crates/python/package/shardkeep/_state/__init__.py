"""Walking a state tree, to list what is saved and what a load fills. It knows no framework."""
