"""Call variants in each sample of a sheet. Run `python make_data.py`, then `teamster run`, and look in results/."""

import steps

import teamster as tm

params = tm.params("params.toml")
lanes = steps.read_sheet(params["sheet"])  # {("A", "L1"): (R1, R2), ("A", "L2"): ...}

pipeline = tm.Pipeline(memory="300MB")

index = pipeline.add("index", steps.index, tm.File(params["reference"]))
bams = pipeline.add("align", steps.align, tm.each(lanes), index, params["preset"]).using(temporary=True)
merged = pipeline.add("merge", steps.merge, tm.group(bams, by=0))  # merge[A]
passed = pipeline.add("check", steps.check, tm.each(merged), params["min_reads"])  # may skip a sample
regions = pipeline.add("regions", steps.regions, tm.each(passed))
calls = pipeline.add("call", steps.call, tm.flatten(regions), tm.each(passed), index, params["min_quality"])
vcfs = pipeline.add("concat", steps.concat, tm.group(calls, by=0))
summary = pipeline.add("summary", steps.summarize, vcfs.pick("variants"))

passed.publish("results/{key}/{name}")
vcfs.pick("vcf").publish("results/{key}/calls.vcf.gz")
summary.publish("results/summary.tsv")
