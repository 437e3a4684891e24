"""All the code that shapes a static graph."""
