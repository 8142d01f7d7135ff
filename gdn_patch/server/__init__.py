"""What runs in the server's process: rebinding, routing, and each host's seams."""
