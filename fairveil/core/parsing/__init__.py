"""Turn the values of a table, as people write them, into numbers, dates and labels."""
