"""Local and global explanations."""
