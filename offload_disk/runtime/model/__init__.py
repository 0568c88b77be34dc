"""What a model holds, how that changes, and the exchange of its tensors for offloaded ones and back.

Invariant: between calls, every weight that the plan does not persist is an `OffloadedTensor`. `Component` keeps the
inventory and notices when the model no longer matches it. Nothing here knows of hooks or of other components' plans.
"""
