"""A checkpoint's tensors together with the metadata of its header."""

from collections.abc import Mapping
from typing import Any


class StateDict(dict[str, Any]):
    """Since 0.44 diffusers expects `metadata` on whatever its readers return. To pytree this is a leaf, not a dict."""

    def __init__(self, tensors: Mapping[str, Any], metadata: Mapping[str, Any] | None = None) -> None:
        super().__init__(tensors)
        self.metadata = dict(metadata or {})
