"""Addresses that may hold secrets."""

import urllib.parse


def redacted(url: str) -> str:
    """Without its user, password and query, any of which may be a secret."""
    scheme, separator, _ = url.partition("://")
    if not separator:
        return url
    try:
        parts = urllib.parse.urlsplit(url)
        _ = parts.port  # raises where a password holds a bare / or ?, and would pass for the port
    except ValueError:
        return f"{scheme}://..."
    return f"{scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
