"""Each weight's value and state.

Invariant: a weight's true value is its alias's memory if it has an alias, and otherwise its `Value`, which is
immutable. Only `WeightTable` assigns values. It counts each change, so the parts above can tell from one number whether
what they prepared is still valid. `commits` decides on new contents, and `spilling` on new places for the same bytes.
"""
