"""Recipes, records and verdicts. Standard library only."""
