"""Started by `scripts/check-gpu`, in the environment that it has set up."""

import os
import sys
from pathlib import Path

from scripts.gpu_checks.catalogue import CHECKS
from scripts.gpu_checks.runner import run_checks

device, folder, report, seconds, only = sys.argv[1:]
known = [check.name for check in CHECKS]
names = [name.strip() for name in only.split(",")] if only else known
if unknown := set(names) - set(known):
    sys.exit(f"--only takes any of {','.join(known)}, not {min(unknown)!r}.")
os.environ.update(HF_HUB_OFFLINE="1", DIFFUSERS_VERBOSITY="error", TRANSFORMERS_VERBOSITY="error", TQDM_DISABLE="1")
try:
    chosen = [check for check in CHECKS if check.name in (*names, "machine")]
    sys.exit(0 if run_checks(chosen, device, Path(folder), Path(report), float(seconds)) else 1)
except KeyboardInterrupt:
    sys.exit(130)
except OSError as error:
    sys.exit(f"error: {error}")
