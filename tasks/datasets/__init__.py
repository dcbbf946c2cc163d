"""Named data sets, and the loading of any `data` section."""
