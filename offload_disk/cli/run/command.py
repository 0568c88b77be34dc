"""`offload-disk run`, as far as it needs no heavy import."""

from offload_disk.cli.options import GenerationFlags, Model, ModelFlags, OffloadFlags, OutputFlags, with_flag_groups
from offload_disk.cli.request import read_request


@with_flag_groups
def run(
    model: Model, generation: GenerationFlags, saving: OutputFlags, loading: ModelFlags, offloading: OffloadFlags
) -> None:
    """Generate images, videos or sound from streamed weights."""
    request = read_request(model, generation, saving, loading)

    from offload_disk.cli.run.launch import launch

    launch(request, generation, saving, offloading)
