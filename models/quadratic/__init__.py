"""The quadratic network of Franco et al., trained from aggregated sums."""
