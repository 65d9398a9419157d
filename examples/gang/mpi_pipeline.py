"""Compile an MPI program, and run it on four ranks for each of two inputs."""

from pathlib import Path

import teamster as tm


def compile_program(source):
    program = tm.context().output / "allreduce"
    tm.shell("mpicc -o {program} {source}", program=program, source=source)
    return tm.File(program)


pipeline = tm.Pipeline()
program = pipeline.add("program", compile_program, tm.File(Path(__file__).with_name("allreduce.c"))).using(
    pool="driver"
)
sums = pipeline.add("sums", tm.mpi, "{program} {factor}", program=program, factor=tm.each([1, 100])).using(ranks=4)

if __name__ == "__main__":
    pipeline.run()
    print(*pipeline.read("sums"), sep="", end="")
