"""Sample sets. This needs numpy, so scons's own process never imports it."""
