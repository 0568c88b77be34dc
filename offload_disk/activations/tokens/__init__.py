"""Computes a transformer a few tokens at a time, through its own `forward`.

The model runs once, at its true shapes. A function that treats each token by itself is not computed but recorded
(`rules.py`), and returns a tensor without memory (`deferral.py`). When a value is needed, at the latest when a block
returns, the record (`graph.py`) is computed in sweeps over the tokens (`sweeps.py`). Attention needs its keys and
values whole, so they get a sweep of their own. A function without a rule gets whole tensors, so whatever mixes tokens
in another way is computed as it always is.
"""
