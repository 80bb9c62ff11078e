"""What enters every Python process of a compile, a fork's script included."""
