"""Runs a call into a model: the hooks that notice it, its frames, and the binding of each module's weights.

Invariant: a module's weights are bound exactly while some frame is inside its `forward`, and what was written to them
is stored before their slot is freed. `Executor` maintains this under the session lock.
"""
