"""Reading PTX, and what can be told about a kernel before it runs."""
