"""The commands `host` and `join`: sites train one model, and none has to trust another."""
