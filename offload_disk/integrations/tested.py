"""The newest release of each library that the tests have passed with. `constraints.txt` pins the same."""

from packaging.version import Version

TESTED = {
    "accelerate": "1.16.0",
    "comfy-kitchen": "0.2.44",
    "diffusers": "0.44.0",
    "gguf": "0.19.0",
    "huggingface-hub": "2.9.0",
    "peft": "0.22.0",
    "safetensors": "0.8.0",
    "torch": "2.13.0",
    "transformers": "5.27.1",
}


def is_newer(library: str, version: str) -> bool:
    """A build's own suffix, as in `2.13.0+cu130`, does not count."""
    return Version(version).release > Version(TESTED[library]).release
