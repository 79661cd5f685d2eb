"""What any check needs. Nothing here knows of rotation."""
