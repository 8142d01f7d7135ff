"""The `tune` command: finds this GPU's schedules, and stores them."""
