"""What a user has named, as it was typed. Nothing here has been looked for yet."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Named(NamedTuple):
    """`[NAME=]SOURCE`, where a source is a file, a folder, a hub id or an address on the hub."""

    name: str | None
    source: str


class Argument(NamedTuple):
    """A value for the pipeline, and the names that pipelines have for it, the likeliest first."""

    names: tuple[str, ...]
    value: Any


@dataclass(frozen=True)
class Choices:
    model: str
    revision: str | None = None
    variant: str | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)  # torch's names, by component or "default"
    fp8: bool = False
    configs: Sequence[Named] = ()  # of single files, by component; without a name, of `model`
    components: Sequence[Named] = ()  # without a name, the denoiser
    left_out: Sequence[str] = ()  # components
    pipeline: str | None = None
    suggested_pipeline: str | None = None  # by the metadata of an earlier result, which is not trusted
    upscales: bool = False  # so the model's latent upsampler is wanted, if it has one
    loras: Sequence[Named] = ()  # with a name, for that component alone
    ip_adapters: Sequence[str] = ()
    embeddings: Sequence[Named] = ()  # textual inversions, by token
    arguments: Sequence[Argument] = ()  # they choose the pipeline's class, or a modular pipeline's blocks
