class PatchError(Exception):
    """A problem that the user can act on. The message names the cause and the remedy."""
