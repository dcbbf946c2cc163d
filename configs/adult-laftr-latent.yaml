# Fair decisions are not yet a fair representation. A narrow latent has no room for the group.
name: adult-laftr-latent
data:
  dataset: adult
method:
  kind: laftr
grid:
  method.latent: [1, 2, 8]
repeats: 10
explain: false
