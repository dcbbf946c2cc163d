# What the adversary's weight costs at each level of privacy.
name: adult-laftr-tradeoff
data:
  dataset: adult
method:
  kind: laftr
grid:
  method.fairness_weight: [0, 0.25, 1, 4]
  method.epsilon: [null, 1, 3]
  method.adversary: [2x32, 4x64]
repeats: 5
explain: false
