"""The projections of a layer, for `check`, `bench` and `tune`."""
