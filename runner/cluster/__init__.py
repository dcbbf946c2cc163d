"""The connection to Ray, and the resources of its nodes."""
