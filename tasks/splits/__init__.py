"""From a table to encoded training, validation and test rows."""
