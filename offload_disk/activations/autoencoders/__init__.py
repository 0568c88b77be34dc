"""Computes an autoencoder's `encode` or `decode` in strips of rows, through the model's own code and without blending.

`deferral` records the operators on large tensors, `rules` says which input rows each needs, and `sweep` computes them.
"""

from offload_disk.activations.autoencoders.calls import call_in_strips, entry_points
from offload_disk.activations.autoencoders.offloading import MethodsInStrips
from offload_disk.activations.autoencoders.prediction import LADDER, method_for, predict

__all__ = ["LADDER", "MethodsInStrips", "call_in_strips", "entry_points", "method_for", "predict"]
