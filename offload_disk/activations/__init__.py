"""Predicts the memory that a call's activations take, and computes the call in chunks where they do not fit."""
