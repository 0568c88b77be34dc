"""The checks of `scripts/check-gpu`, on the benchmark's models and runners. `catalogue.py` lists them."""
