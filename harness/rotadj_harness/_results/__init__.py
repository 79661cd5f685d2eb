"""The result tables: their rows, their files, and the views of them."""
