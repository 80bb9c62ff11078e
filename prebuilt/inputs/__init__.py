"""What a recipe depends on, and how the tree stands against a record. Standard library only."""
