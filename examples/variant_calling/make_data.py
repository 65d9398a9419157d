"""Make a genome of three chromosomes, and lanes of reads, from the phage in Debian's bowtie2-examples."""

import gzip
import itertools
import textwrap
from pathlib import Path

SOURCE = Path("/usr/share/doc/bowtie2/examples")
PAIRS = {"A_L1": 800, "A_L2": 800, "B_L1": 700, "B_L2": 600, "C_L1": 700, "C_L2": 700, "D_L1": 40, "E_L1": 1200}

data = Path(__file__).parent / "data"
data.mkdir(exist_ok=True)

with gzip.open(SOURCE / "reference/lambda_virus.fa.gz", "rt") as fasta:
    genome = "".join(line.strip() for line in fasta if not line.startswith(">"))
with open(data / "genome.fa", "w") as fasta:
    for number, chromosome in enumerate(textwrap.wrap(genome, len(genome) // 3 + 1), 1):
        print(f">chr{number}", textwrap.fill(chromosome, 60), sep="\n", file=fasta)

for mate in (1, 2):
    with gzip.open(SOURCE / f"reads/reads_{mate}.fq.gz", "rt") as reads:
        for lane, pairs in PAIRS.items():
            (data / f"{lane}_R{mate}.fq").write_text("".join(itertools.islice(reads, 4 * pairs)))
