# The grid of Eponeshnikov et al. on German credit. 630 training rows are few for a small ε.
name: german-laftr
data:
  dataset: german
method:
  kind: laftr
grid:
  - method.kind: [logistic]
  - method.fairness: [parity, odds]
    method.adversary: [2x32, 4x64]
  - method.fairness: [parity, odds]
    method.adversary: [2x32, 4x64]
    method.epsilon: [1, 3, 10, 30]
    # false is the paper's "encoder and classifier" arm. It adds noise, but no ε holds for it.
    method.private_adversary: [true, false]
repeats: 10
explain: false
