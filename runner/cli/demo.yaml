name: synthetic-demo
data:
  dataset: synthetic
  train_rows: 2000
  validation_share: 0.5
method:
  kind: encrypted
  epochs: 10
grid:
  - method.kind: [logistic]
  - method.fairness_weight: [0, 3, 30]
acceptable_gap: 0.1
repeats: 2
