"""Where the core meets vLLM's objects. features.py names the functions that install it all."""
