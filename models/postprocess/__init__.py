"""The `postprocess` method, which makes another model's scores fair."""
