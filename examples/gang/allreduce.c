/* Each rank brings (rank + 1) * the argument, and all of them learn the sum. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    long part = (rank + 1) * (argc > 1 ? atol(argv[1]) : 1), sum;
    MPI_Allreduce(&part, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("ranks=%d sum=%ld\n", size, sum);
    return MPI_Finalize();
}
