"""`fairveil audit`: measure any model from its decisions or scores, and check bounds on it."""
