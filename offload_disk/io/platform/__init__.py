"""All that differs between operating systems. Each facility is looked for when it is used, and may be missing."""
