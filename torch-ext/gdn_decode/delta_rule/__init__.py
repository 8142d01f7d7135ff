"""What the Gated DeltaNet operations share: Triton code, input checks, schedules and reference."""
