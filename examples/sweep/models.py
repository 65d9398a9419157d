"""Plain scikit-learn: nothing here knows about Teamster."""

from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures
from sklearn.svm import SVC


def split_digits():
    images, digits = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    train, rest = train_test_split(range(len(digits)), test_size=0.4, stratify=digits, random_state=0)
    validation, test = train_test_split(rest, test_size=0.5, stratify=digits[rest], random_state=0)
    parts = {"train": train, "validation": validation, "test": test}
    return {name: (images[rows], digits[rows]) for name, rows in parts.items()}


def svm(data, c, gamma):
    return score(f"SVM, C={c}, gamma={gamma}", SVC(C=c, gamma=gamma), data)


def polynomial(data, degree):
    model = make_pipeline(PolynomialFeatures(degree), RidgeClassifier(alpha=10))
    return score(f"ridge on products up to degree {degree}", model, data)


def score(name, model, data):
    model.fit(*data["train"])
    return {"model": name} | {part: round(float(model.score(*data[part])), 4) for part in ("validation", "test")}


def choose(*sweeps):
    """By the validation images alone, so that the winner's test score is a fair estimate."""
    return max((result for sweep in sweeps for result in sweep), key=lambda result: result["validation"])
