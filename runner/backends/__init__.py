"""Where encrypted rows are evaluated: on Ray actors, or behind a gRPC server."""
