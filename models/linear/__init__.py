"""Linear models from second moments alone, which may be encrypted sums or carry privacy noise."""
