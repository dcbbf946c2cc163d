"""Tables, significance tests, the total ε and model selection, from stored records."""
