"""Split a table into encoded training, validation and test rows."""
