"""The patch on disk. Imports neither torch nor a host; `revert` needs only the standard library."""
