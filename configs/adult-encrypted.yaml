# The head of Franco et al. on all of Adult, under CKKS, beside the unfair baseline.
name: adult-encrypted
data:
  dataset: adult
method:
  kind: encrypted
  fairness: parity
grid:
  - method.kind: [logistic]
  - method.fairness_weight: [0, 3, 20]
acceptable_gap: 0.1
repeats: 3
