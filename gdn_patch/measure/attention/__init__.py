"""What the records of paged attention are made of."""
