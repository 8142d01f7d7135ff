"""`qualify`: real engines on the user's install, as stock and as patched."""
