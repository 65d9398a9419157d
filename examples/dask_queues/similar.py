"""Which modules of Python's standard library are most alike? Plain Dask, on two queues."""

import os
import re
import sysconfig
from collections import Counter
from pathlib import Path

import dask
import dask.bag as db
import numpy as np
from distributed import Client

import teamster as tm


def queue():
    return os.environ.get("SLURM_JOB_PARTITION", "this machine")


def count_names(path):
    return path.stem, Counter(re.findall(r"[A-Za-z_]\w{3,}", path.read_text(errors="replace"))), queue()


def closest_pairs(modules, how_many):
    """By the cosine between TF-IDF vectors. The dense matrix is what needs the memory."""
    names, counts, queues = zip(*modules, strict=True)
    columns = {word: column for column, word in enumerate(set().union(*counts))}
    vectors = np.zeros((len(names), len(columns)))
    for vector, words in zip(vectors, counts, strict=True):
        vector[[columns[word] for word in words]] = np.log1p(list(words.values()))
    vectors *= np.log(len(names) / np.count_nonzero(vectors, axis=0))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    likeness = np.triu(vectors @ vectors.T, 1)
    best = zip(*np.unravel_index(np.argsort(-likeness, axis=None)[:how_many], likeness.shape), strict=True)
    return [(names[a], names[b], likeness[a, b]) for a, b in best], set(queues), queue()


if __name__ == "__main__":
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    with tm.Cluster() as cluster, Client(cluster):
        # Made a delayed value out here: inside the block, the whole bag would take on the annotation.
        modules = dask.delayed(db.from_sequence(files, npartitions=16).map(count_names))
        with dask.annotate(resources={"pool-big": 1}):
            comparison = dask.delayed(closest_pairs)(modules, 10)
        pairs, counted_on, compared_on = comparison.compute()
    print(f"{len(files)} modules, counted on {', '.join(counted_on)} and compared on {compared_on}")
    for first, second, likeness in pairs:
        print(f"{likeness:.2f}  {first} and {second}")
