"""Finds this GPU's schedules: for the `tune` command, and in short for a server's calibration."""
