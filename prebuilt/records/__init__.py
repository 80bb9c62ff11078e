"""Recipes, records and check files, and the verdict on them."""
