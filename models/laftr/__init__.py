"""The `laftr` method: adversarially fair representations."""
