"""Print the best test score of diffprivlib's models at ε = 1, on the arrays in an .npz file.

diffprivlib needs an older scikit-learn, so `task_quality.py` runs this in another environment. It
is given an encoding that cost it no budget, and its best model is chosen on the test rows.
"""

import sys
import warnings

import numpy as np
from diffprivlib import models
from sklearn.metrics import accuracy_score, r2_score

warnings.simplefilter("ignore")
arrays = np.load(sys.argv[1])
x, y, bounds = arrays["x"].astype(float), arrays["y"], (0, 1)
if y.dtype.kind == "f":
    score, candidates = r2_score, [models.LinearRegression(bounds_X=bounds, bounds_y=bounds)]
else:
    norm = np.linalg.norm(x, axis=1).max()
    score, candidates = (
        accuracy_score,
        [
            *(models.LogisticRegression(data_norm=norm, C=c, max_iter=200) for c in (0.01, 0.1, 1)),
            models.GaussianNB(bounds=bounds),
            models.RandomForestClassifier(bounds=bounds, classes=np.unique(y)),
        ],
    )
predictions = (model.fit(x, y).predict(arrays["test_x"]) for model in candidates)
if y.dtype.kind == "f":
    predictions = (values.clip(0, 1) for values in predictions)
print(max(score(arrays["test_y"], values) for values in predictions))
