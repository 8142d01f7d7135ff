"""What the records of the Gated DeltaNet operations share."""
