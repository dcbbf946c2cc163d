# Every method on the same rows: one frontier for each level of privacy.
name: adult-comparison
data:
  dataset: adult
method:
  kind: encrypted
  encryption: none  # plaintext mode gives the encrypted model's scores; ckks takes minutes
grid:
  - method.kind: [logistic]
  - method.kind: [boosting]
    method.max_gap: [0.02, 0.05, 0.1]
  - method.kind: [encrypted, laftr]
    method.epsilon: [null, 1]
    method.max_gap: [0.02, 0.05, 0.1]
repeats: 3
explain: false
