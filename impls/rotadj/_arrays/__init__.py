"""What differs between NumPy, torch and CuPy, and how work passes from one to another."""
