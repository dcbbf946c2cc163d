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
# The paper scores a logistic regression on the latent, and pools every ε and both of its arms.
published:
  source: Eponeshnikov et al. (2023), the means of Tables 4 to 6
  figures:
    - name: unfair baseline
      where: {method.kind: logistic}
      metrics: {accuracy: 0.853, dp_gap: 0.169, eo_gap_sum: 0.117}
    - name: parity, adversary 2x32, no privacy
      where: {method.fairness: parity, method.adversary: 2x32, method.epsilon: null}
      metrics: {probe_accuracy: 0.810, probe_dp_gap: 0.097, probe_eo_gap_sum: 0.084}
    - name: parity, adversary 4x64, no privacy
      where: {method.fairness: parity, method.adversary: 4x64, method.epsilon: null}
      metrics: {probe_accuracy: 0.792, probe_dp_gap: 0.060, probe_eo_gap_sum: 0.076}
    - name: parity, adversary 2x32, with noise
      where: {method.fairness: parity, method.adversary: 2x32, method.epsilon: [1, 3, 10, 30]}
      metrics: {probe_accuracy: 0.777, probe_dp_gap: 0.059, probe_eo_gap_sum: 0.103}
    - name: parity, adversary 4x64, with noise
      where: {method.fairness: parity, method.adversary: 4x64, method.epsilon: [1, 3, 10, 30]}
      metrics: {probe_accuracy: 0.777, probe_dp_gap: 0.057, probe_eo_gap_sum: 0.092}
    - name: odds, adversary 2x32, no privacy
      where: {method.fairness: odds, method.adversary: 2x32, method.epsilon: null}
      metrics: {probe_accuracy: 0.803, probe_dp_gap: 0.080, probe_eo_gap_sum: 0.114}
    - name: odds, adversary 4x64, no privacy
      where: {method.fairness: odds, method.adversary: 4x64, method.epsilon: null}
      metrics: {probe_accuracy: 0.804, probe_dp_gap: 0.081, probe_eo_gap_sum: 0.107}
    - name: odds, adversary 2x32, with noise
      where: {method.fairness: odds, method.adversary: 2x32, method.epsilon: [1, 3, 10, 30]}
      metrics: {probe_accuracy: 0.779, probe_dp_gap: 0.061, probe_eo_gap_sum: 0.113}
    - name: odds, adversary 4x64, with noise
      where: {method.fairness: odds, method.adversary: 4x64, method.epsilon: [1, 3, 10, 30]}
      metrics: {probe_accuracy: 0.778, probe_dp_gap: 0.057, probe_eo_gap_sum: 0.090}
