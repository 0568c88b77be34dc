"""diffusers' own command, with `--cpu-offload group` on this backend.

Usage: python diffusers_run.py run --model MODEL --cpu-offload group ...
"""

from diffusers.commands.diffusers_cli import main

import offload_disk

offload_disk.install(max_device_memory="auto", max_host_memory="auto", low_memory_loading=True)
main()
