"""The sentences, units and glossary that differ between two labels, classes and an amount."""
