"""What every layer needs and that knows no model: errors, settings, parsing and the system."""
