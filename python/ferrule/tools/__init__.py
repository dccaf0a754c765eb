"""The Tool seam, its kinds, and the registry that dispatches them all alike."""
