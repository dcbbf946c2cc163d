# How well an attacker predicts the group from LAFTR's latent (`leak_auc`), and how well a logistic
# regression predicts the label from it (`probe_*`), as the fairness weight rises.
name: adult-laftr-latent
data:
  dataset: adult
method:
  kind: laftr
grid:
  method.fairness_weight: [0, 0.3, 1, 4, 20]
  method.epsilon: [null, 1]
repeats: 5
explain: false
