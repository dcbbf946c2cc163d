# The 37 configurations of Eponeshnikov et al., with the paper's own settings.
name: adult-laftr-paper
data:
  dataset: adult
  segments: 1
method:
  kind: laftr
  fairness_weight: 1
  epochs: 250
  batch_size: full
  learning_rate: 0.14
  adversary_learning_rate: 0.14
  momentum: 0.9
  decay_power: 2
  encoder: 2x32
  classifier: 2x32
  clip: 10
  adversary_clip: 10
  adequacy_tries: 3  # refit until the accuracy is over 0.5 and both gaps are within 0.02
  # These turn fairveil's additions off.
  max_leak_auc: 1
  decision_weight: 0
  warmup: 0
  reversal_clip: 0
  batch_clip: 0
  weight_decay: 0
  adversary_weight_decay: 0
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
