"""The built-in compiler and metadata extractor."""
