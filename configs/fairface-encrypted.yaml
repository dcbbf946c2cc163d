# The proposed architecture of Franco et al.: a pretrained bottleneck, then the encrypted head.
name: fairface-encrypted
data:
  dataset: fairface
  validation_share: 0.1
  pretrain_rows: 7000
  train_rows: 1000  # as in the paper; null trains on all the images that are left
method:
  kind: encrypted
  backbone: resnet50_clip.openai  # its model card limits it to research
  penalty: decisions
grid:
  - method.fairness_weight: [0, 1, 15]
  # 1,000 images place a gap only to about 0.03. A bound that is judged on more does better.
  - method.max_gap: [0.03]
    data.validation_share: [0.25]
    data.pretrain_rows: [6000]
repeats: 5
