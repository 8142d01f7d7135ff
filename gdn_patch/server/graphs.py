"""CUDA graphs, which keep each launch that they have captured."""

import torch


def in_capture(tensor: torch.Tensor) -> bool:
    """Whether a launch on it would go into a graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
