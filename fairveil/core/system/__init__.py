"""Files, threads and devices of the machine."""
