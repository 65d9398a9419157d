"""Align sequencing reads to the genome of phage lambda. Run it with `teamster run`, then open summary.md."""

from pathlib import Path

from steps import align, build_index, measure, merge, write_summary

import teamster as tm

DATA = Path("/usr/share/doc/bowtie2/examples")  # Debian's bowtie2-examples
GENOME = tm.File(DATA / "reference/lambda_virus.fa.gz")
SAMPLES = {
    "paired": [tm.File(DATA / "reads/reads_1.fq.gz"), tm.File(DATA / "reads/reads_2.fq.gz")],
    "long": [tm.File(DATA / "reads/longreads.fq.gz")],
}

pipeline = tm.Pipeline(memory="300MB")

index = pipeline.add("index", build_index, GENOME)
alignments = pipeline.add("align", align, tm.each(SAMPLES), index).using(cores=2, memory="500MB")
per_sample = pipeline.add("per_sample", measure, tm.each(alignments))
merged = pipeline.add("merge", merge, alignments)
overall = pipeline.add("overall", measure, merged)
summary = pipeline.add("summary", write_summary, per_sample, overall, "summary.md")
