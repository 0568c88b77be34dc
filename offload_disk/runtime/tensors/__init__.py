"""The tensor subclasses that take a weight's place, and autograd over them.

Invariant: any operation on one of them gives what the plain tensor would give, or raises an `OffloadError`. They hold
none of a weight's state: a read goes to `weights.reading`, and a write to `weights.writing`.
"""
