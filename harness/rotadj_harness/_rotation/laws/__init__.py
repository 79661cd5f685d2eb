"""The laws of rotation. Importing a module adds its laws to the list."""
