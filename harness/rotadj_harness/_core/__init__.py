"""The parts that every check needs, whatever the kernel. Nothing here knows of rotation."""
