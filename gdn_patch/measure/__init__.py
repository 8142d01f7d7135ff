"""`check` and `bench`: the commands that run the kernels."""
