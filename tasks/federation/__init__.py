"""What a site of a federated study does with its own table, and what it sends."""
