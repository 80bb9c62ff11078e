"""How a tree stands against its records."""
