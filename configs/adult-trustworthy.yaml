# One model: trained on encrypted rows, differentially private, and within a bound on the gap.
name: adult-trustworthy
data:
  dataset: adult
method:
  kind: encrypted
  epsilon: 1
  fairness: parity
  max_gap: 0.05
