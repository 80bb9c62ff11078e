"""Files, digests, atomic writes, caches, JSON documents and pickle containers."""
