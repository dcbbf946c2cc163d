"""Code that every layer uses and that depends on no model: errors, settings, parsing, system."""
