# Franco et al., with the rates and the λ of their code where the paper gives none.
# With VGG-Face weights, add backbone_weights, pixel_mean and pixel_std.
name: fairface-paper
data:
  dataset: fairface
  pretrain_rows: 7000
  train_rows: 1000
method:
  kind: encrypted
  backbone: vgg16.tv_in1k
  pooling: flatten
  pretrain_optimizer: adadelta
  pretrain_batch_size: 150
  pretrain_epochs: 10
  pretrain_literal: true
  penalty: preactivation
  precondition: false
  optimizer: sgd
# ImageNet's weights give weaker features than VGG-Face's. So 50 epochs stand beside the paper's 10,
# and λ = 1 and 3 beside its values.
grid:
  - method.encryption: [ckks]
    method.learning_rate: [0.02]
    method.epochs: [10, 50]
    method.fairness_weight: [0, 1, 3, 10, 15, 20]
  - method.encryption: [none]
    method.learning_rate: [0.05]
    method.epochs: [10, 50]
    method.fairness_weight: [0, 1, 3, 10, 15, 20]
repeats: 3
# The paper gives accuracy and the gap only as the points of a plot, so those four are approximate.
published:
  source: Franco et al. (2021), Figure 2 and Table 3, on VGG-Face's weights
  figures:
    - name: encrypted, λ = 0
      where: {method.encryption: ckks, method.epochs: 10, method.fairness_weight: 0}
      metrics: {accuracy: 0.800, dp_gap: 0.103, epoch_seconds: 2100, memory_gb: 30}
    - name: encrypted, λ = 15
      where: {method.encryption: ckks, method.epochs: 10, method.fairness_weight: 15}
      metrics: {accuracy: 0.656, dp_gap: 0.070, epoch_seconds: 3000, memory_gb: 30}
