"""What the record of paged attention is made of."""
