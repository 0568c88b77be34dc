"""Brings a group's bytes from a file or from RAM into a slot, before they are needed.

Invariant: a range of the ring is refilled only after its transfer was retired and no tensor views it any more.
`Prefetcher` decides which groups are transferred and when, a `Transport` moves them, and `Fetcher` owns both. Nothing
here knows of modules or of a weight's state.
"""
