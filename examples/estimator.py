"""Adapts a scikit-learn classifier to a sensor that has drifted, on a DataFrame with missing values."""

import numpy as np
from sklearn.datasets import load_wine
from sklearn.model_selection import train_test_split

from fastda import DomainAdaptationClassifier

X, y = load_wine(return_X_y=True, as_frame=True)
X, X_target, y, y_target = train_test_split(X, y, test_size=0.5, random_state=0, stratify=y)

# The synthetic drift: an offset of up to 2.5 standard deviations on each column, and 3% of the values lost.
random = np.random.default_rng(0)
X_target = X_target + random.uniform(-2.5, 2.5, X.shape[1]) * X.std()
X_target = X_target.mask(random.random(X_target.shape) < 0.03)

plain = DomainAdaptationClassifier(steps=150).fit(X, y)
adapted = DomainAdaptationClassifier(steps=150).fit(X, y, X_target=X_target)
print(f"adapted {adapted.score(X_target, y_target):.1%}, without adaptation {plain.score(X_target, y_target):.1%}")
print("without labels: accuracy", np.round(adapted.expected_accuracy_range_, 2), "prior", adapted.class_prior_.round(2))
