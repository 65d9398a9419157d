"""Each step writes into its own folder, and returns its files so that Teamster tracks their content."""

import csv

import teamster as tm


def read_sheet(path):
    """The two FASTQ files of each sample and lane."""
    lanes = {}
    with open(path, newline="", encoding="utf-8-sig") as sheet:
        for row in csv.DictReader(sheet):
            key = row["sample"], row["lane"]
            if key in lanes:
                raise ValueError(f"{path} has lane {row['lane']} of sample {row['sample']} twice")
            lanes[key] = tm.File(row["r1"]), tm.File(row["r2"])
    return lanes


def index(genome):
    folder = tm.context().output
    tm.shell(
        "cp {genome} {copy} && samtools faidx {copy} && bowtie2-build --quiet {copy} {prefix}",
        genome=genome,
        copy=folder / "genome.fa",
        prefix=folder / "genome",
    )
    return tm.File(folder)


def align(reads, index, preset):
    """Bowtie 2 writes its summary to standard error: see `teamster logs 'align[A,L1]'`."""
    here = tm.context()
    sample, lane = here.key
    bam = here.output / "lane.bam"
    tm.shell(
        "bowtie2 --threads {cores} --reorder {preset} --rg-id {group} --rg {name} -x {prefix} -1 {r1} -2 {r2}"
        " | samtools sort --no-PG -m 50M -o {bam}",
        cores=here.cores,
        preset=f"--{preset}",
        group=f"{sample}.{lane}",
        name=f"SM:{sample}",
        prefix=index / "genome",
        r1=reads[0],
        r2=reads[1],
        bam=bam,
    )
    return tm.File(bam)


def merge(lanes):
    bam = tm.context().output / "reads.bam"
    tm.shell("samtools merge --no-PG -p {bam} {lanes} && samtools index {bam}", bam=bam, lanes=list(lanes.values()))
    return {"bam": tm.File(bam), "bai": tm.File(f"{bam}.bai")}


def aligned_reads(sample):
    """How many reads each chromosome has."""
    rows = [line.split("\t") for line in tm.shell("samtools idxstats {bam}", bam=sample["bam"]).splitlines()]
    return {chromosome: int(count) for chromosome, _, count, _ in rows}


def check(sample, min_reads):
    reads = sum(aligned_reads(sample).values())
    if reads < min_reads:
        raise tm.Skip(f"only {reads:,} reads aligned, and {min_reads:,} are needed")
    return sample


def regions(sample):
    return {chromosome: chromosome for chromosome, count in aligned_reads(sample).items() if count}


def call(region, sample, index, min_quality):
    bcf = tm.context().output / "calls.bcf"
    tm.shell(
        "bcftools mpileup --no-version -Ou -r {region} -f {genome} {bam}"
        " | bcftools call --no-version --ploidy 1 -mv -Ou"
        " | bcftools view --no-version -i {condition} -Ob -o {bcf}",
        region=region,
        genome=index / "genome.fa",
        bam=sample["bam"],
        condition=f"QUAL>={min_quality}",
        bcf=bcf,
    )
    return tm.File(bcf)


def concat(parts):
    vcf = tm.context().output / "calls.vcf.gz"
    tm.shell("bcftools concat --no-version -Oz -o {vcf} {parts}", vcf=vcf, parts=list(parts.values()))
    return {"vcf": tm.File(vcf), "variants": int(tm.shell("bcftools view -H {vcf} | wc -l", vcf=vcf))}


def summarize(variants):
    table = tm.context().output / "summary.tsv"
    table.write_text("sample\tvariants\n" + "".join(f"{sample}\t{count}\n" for sample, count in variants.items()))
    return tm.File(table)
