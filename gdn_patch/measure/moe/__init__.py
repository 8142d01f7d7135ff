"""What the record of the mixture of experts is made of."""
