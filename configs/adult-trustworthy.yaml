# One model: differentially private, and within a bound on the gap. Under epsilon the encrypted head is
# its linear fit to the noised moments, so no row reaches a worker and nothing needs encrypting.
name: adult-trustworthy
data:
  dataset: adult
method:
  kind: encrypted
  epsilon: 1
  fairness: parity
  max_gap: 0.05
