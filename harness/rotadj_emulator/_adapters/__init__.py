"""One module for each hosted library. Only these may use what is private to a library."""
