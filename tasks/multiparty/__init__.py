"""The files that key holders, data owners and clusters exchange."""
