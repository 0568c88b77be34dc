"""The limits on requests, which are tighter than those of `run`. `docs/server.md` lists them."""

from offload_disk.generation.limits import Limit

UNFINISHED_JOBS = 128
FINISHED_JOBS = 256  # that can still be asked for
WAITING_INPUT_PIXELS = 256_000_000  # in the uploads of all unfinished jobs, which are held decoded

JSON_BYTES = 2 << 20
FORM_BYTES = 64 << 20
UPLOADS = 16
FIELDS = 64
INPUT_PIXELS = Limit(64_000_000, "pixels")  # in all uploads of a request

SIDE = Limit(8_192, "pixels on a side")
AREA = Limit(4_096**2, "pixels")
RESULT_PIXELS = Limit(500_000_000, "pixels in all frames of its results")
STEPS = 1_000
FRAMES = Limit(1_000, "frames")
FRAME_RATE = 120
COUNT = 16
