"""Each step writes into its own folder, and returns its files so that Teamster tracks their content."""

import json
from pathlib import Path

import teamster as tm


def build_index(genome):
    folder = tm.context().directory
    tm.shell("bowtie2-build --quiet {genome} {prefix}", genome=genome, prefix=folder / "genome")
    return [tm.File(path) for path in sorted(folder.glob("genome.*.bt2"))]


def align(reads, index):
    """Bowtie 2 writes its summary to standard error: see `teamster logs 'align[paired]'`."""
    here = tm.context()
    bam = here.directory / "sorted.bam"
    tm.shell(
        "bowtie2 --threads {cores} --reorder --fast -x {prefix} {reads} | samtools sort -m 100M -o {bam}",
        cores=here.cores,
        prefix=Path(index[0]).with_name("genome"),
        reads=["-1", reads[0], "-2", reads[1]] if len(reads) == 2 else ["-U", reads[0]],
        bam=bam,
    )
    return tm.File(bam)


def merge(alignments):
    bam = tm.context().directory / "merged.bam"
    tm.shell("samtools merge -f {bam} {parts}", bam=bam, parts=list(alignments.values()))
    return tm.File(bam)


def measure(bam):
    counts = json.loads(tm.shell("samtools flagstat -O json {bam}", bam=bam))["QC-passed reads"]
    header, row = tm.shell("samtools coverage {bam}", bam=bam).splitlines()
    coverage = dict(zip(header.split("\t"), row.split("\t"), strict=True))
    return {
        "reads": counts["primary"],
        "aligned": counts["primary mapped"],
        "covered": float(coverage["coverage"]),
        "depth": float(coverage["meandepth"]),
    }


def write_summary(per_sample, overall, path):
    lines = ["| Sample | Reads | Aligned | Genome covered | Mean depth |", "|---|--:|--:|--:|--:|"]
    for name, row in {**per_sample, "all": overall}.items():
        aligned = row["aligned"] / row["reads"]
        lines.append(f"| {name} | {row['reads']:,} | {aligned:.1%} | {row['covered']:.1f}% | {row['depth']:.1f} |")
    Path(path).write_text("\n".join(lines) + "\n")
    return tm.File(path)
