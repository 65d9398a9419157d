import shutil
from pathlib import Path

from support import ROOT, teamster
from support.programs import need


def test_reads_are_aligned_and_summed_up():
    reads = Path("/usr/share/doc/bowtie2/examples/reads/reads_1.fq.gz")
    need(shutil.which("bowtie2") and shutil.which("samtools") and reads.exists(), "bowtie2, its examples and samtools")
    for file in (ROOT / "examples/alignment").glob("*.py"):
        shutil.copy(file, ".")
    teamster("run")
    rows = [line.strip("| ").split(" | ") for line in Path("summary.md").read_text().splitlines()[2:]]
    assert [row[:2] for row in rows] == [["paired", "20,000"], ["long", "6,000"], ["all", "26,000"]]
    assert all(float(aligned[:-1]) > 85 and float(covered[:-1]) > 99 for _, _, aligned, covered, _ in rows)
    assert teamster("logs", "align[long]").stdout.startswith("6000 reads; of these:")
    assert "Everything is up to date" in teamster("run").stderr
