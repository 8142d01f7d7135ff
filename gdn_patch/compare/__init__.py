"""The `compare` command: the user's real server, without us and with us. No torch."""
