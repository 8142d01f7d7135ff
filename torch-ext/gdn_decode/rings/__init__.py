"""Deferred writes: a slot is a checkpoint, plus a ring of the tokens since.

`deferred` appends one token a row, `verify` a token and its drafts, and `fold` adds a ring to its
checkpoint. The modules beside them are their common core.
"""
