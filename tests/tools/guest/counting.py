class Counter:
    """A resource, whose constructor cannot be a tool."""
