# The classical architecture of Franco et al.: is this person 30 or over, fairly by gender?
name: fairface-finetune
data:
  dataset: fairface
method:
  kind: finetune
  backbone: resnet50_clip.openai  # its model card limits it to research
grid:
  method.fairness_weight: [0, 0.3, 2]
repeats: 5
