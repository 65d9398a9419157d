"""Survey the source of Python's standard library. Run it with `teamster run`, then open report.md."""

import sysconfig

from analysis import combine, measure, write_report

import teamster as tm

LIBRARY = sysconfig.get_path("stdlib")
PACKAGES = ["asyncio", "concurrent", "email", "http", "importlib", "json", "logging", "multiprocessing", "xml"]

pipeline = tm.Pipeline(memory="300MB")

sources = pipeline.files("sources", f"{LIBRARY}/*.py", *(f"{LIBRARY}/{package}/**/*.py" for package in PACKAGES))
modules = pipeline.add("modules", measure, tm.each(sources), LIBRARY)
summary = pipeline.add("summary", combine, modules).using(memory="600MB")
report = pipeline.add("report", write_report, summary).publish("report.md")

if __name__ == "__main__":
    pipeline.run()
    print(pipeline.read("report").read_text(encoding="utf-8"))
