"""What a device never starts by itself."""
