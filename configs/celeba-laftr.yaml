# The grid of Eponeshnikov et al. on CelebA's 40 attributes, each -1 or 1. CelebA's terms forbid
# passing it on: bring list_attr_celeba.txt, or Kaggle's CSV of it, and name it with data.path=...
name: celeba-laftr
data:
  path: list_attr_celeba.txt
  # The published header has no name for the first column.
  columns: [
    image_id, 5_o_Clock_Shadow, Arched_Eyebrows, Attractive, Bags_Under_Eyes, Bald, Bangs,
    Big_Lips, Big_Nose, Black_Hair, Blond_Hair, Blurry, Brown_Hair, Bushy_Eyebrows, Chubby,
    Double_Chin, Eyeglasses, Goatee, Gray_Hair, Heavy_Makeup, High_Cheekbones, Male,
    Mouth_Slightly_Open, Mustache, Narrow_Eyes, No_Beard, Oval_Face, Pale_Skin, Pointy_Nose,
    Receding_Hairline, Rosy_Cheeks, Sideburns, Smiling, Straight_Hair, Wavy_Hair,
    Wearing_Earrings, Wearing_Hat, Wearing_Lipstick, Wearing_Necklace, Wearing_Necktie, Young
    ]
  target: Attractive
  positive: 1
  sensitive: Male
  drop: [image_id]
  bounds:
    5_o_Clock_Shadow: [-1, 1]
    Arched_Eyebrows: [-1, 1]
    Bags_Under_Eyes: [-1, 1]
    Bald: [-1, 1]
    Bangs: [-1, 1]
    Big_Lips: [-1, 1]
    Big_Nose: [-1, 1]
    Black_Hair: [-1, 1]
    Blond_Hair: [-1, 1]
    Blurry: [-1, 1]
    Brown_Hair: [-1, 1]
    Bushy_Eyebrows: [-1, 1]
    Chubby: [-1, 1]
    Double_Chin: [-1, 1]
    Eyeglasses: [-1, 1]
    Goatee: [-1, 1]
    Gray_Hair: [-1, 1]
    Heavy_Makeup: [-1, 1]
    High_Cheekbones: [-1, 1]
    Mouth_Slightly_Open: [-1, 1]
    Mustache: [-1, 1]
    Narrow_Eyes: [-1, 1]
    No_Beard: [-1, 1]
    Oval_Face: [-1, 1]
    Pale_Skin: [-1, 1]
    Pointy_Nose: [-1, 1]
    Receding_Hairline: [-1, 1]
    Rosy_Cheeks: [-1, 1]
    Sideburns: [-1, 1]
    Smiling: [-1, 1]
    Straight_Hair: [-1, 1]
    Wavy_Hair: [-1, 1]
    Wearing_Earrings: [-1, 1]
    Wearing_Hat: [-1, 1]
    Wearing_Lipstick: [-1, 1]
    Wearing_Necklace: [-1, 1]
    Wearing_Necktie: [-1, 1]
    Young: [-1, 1]
method:
  kind: laftr
  batch_size: 20000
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
