"""What we do and why, in terms of views.py. Nothing here knows a host's objects."""
