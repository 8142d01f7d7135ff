"""Features of the engine around the model."""
