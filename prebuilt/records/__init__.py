"""Recipes, records and check files; the verdict on them; and the stage that installs them."""
