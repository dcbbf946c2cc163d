"""For each task: how predictions are counted, and the metrics that those counts give."""
