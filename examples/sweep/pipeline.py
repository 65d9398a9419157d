"""Choose a classifier for handwritten digits. Run it with `teamster run`, then `teamster read best`."""

from models import choose, polynomial, split_digits, svm

import teamster as tm


def memory_for(degree):
    """Of 64 pixels there are 2,145 products up to degree 2, and 47,905 up to degree 3."""
    return "3GB" if degree >= 3 else "500MB"


pipeline = tm.Pipeline(memory="500MB")

data = pipeline.add("data", split_digits)
svms = pipeline.add("svm", svm, data, c=tm.cross([0.1, 1, 10, 100]), gamma=tm.cross([0.01, 0.1, 1]))
polynomials = pipeline.add("polynomial", polynomial, data, degree=tm.each([1, 2, 3])).using(memory=memory_for)
best = pipeline.add("best", choose, svms, polynomials)
