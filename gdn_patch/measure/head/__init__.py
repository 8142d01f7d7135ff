"""The head, for `check`, `bench` and `tune`."""
