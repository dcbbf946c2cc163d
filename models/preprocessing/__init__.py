"""From the columns of a table to bounded features."""
