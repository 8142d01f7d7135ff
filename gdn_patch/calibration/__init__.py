"""A server's own short `tune`, without what only its host knows. docs/tuning.md describes it."""
