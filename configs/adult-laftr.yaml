# The 37 configurations of Eponeshnikov et al., with fairveil's defaults.
name: adult-laftr
data:
  dataset: adult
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
