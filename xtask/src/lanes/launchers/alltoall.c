/* What pml's alltoall example does with `none` or one length, for another MPI to do. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned char byte(int from, int to, size_t at)
{
    return (unsigned char)(from * 31 + to * 7 + (int)at + 1);
}

/* Returns the number of messages that arrived intact. */
static int exchange(int me, int size, int length)
{
    size_t total = (size_t)size * length;
    unsigned char *outgoing = malloc(total), *incoming = calloc(total, 1);
    MPI_Request *requests = malloc(2 * size * sizeof *requests);
    if (!outgoing || !incoming || !requests)
        MPI_Abort(MPI_COMM_WORLD, 1);

    for (size_t at = 0; at < total; at++)
        outgoing[at] = byte(me, (int)(at / length), at % length);
    for (int from = 0; from < size; from++)
        MPI_Irecv(incoming + (size_t)from * length, length, MPI_BYTE, from, 0, MPI_COMM_WORLD,
                  &requests[from]);
    for (int to = 0; to < size; to++)
        MPI_Isend(outgoing + (size_t)to * length, length, MPI_BYTE, to, 0, MPI_COMM_WORLD,
                  &requests[size + to]);
    MPI_Waitall(2 * size, requests, MPI_STATUSES_IGNORE);
    for (size_t at = 0; at < total; at++)
        if (incoming[at] != byte((int)(at / length), me, at % length))
            MPI_Abort(MPI_COMM_WORLD, 1);

    free(requests);
    free(incoming);
    free(outgoing);
    return size;
}

static long proportional_kib(void)
{
    char line[256];
    long kib = -1;
    FILE *totals = fopen("/proc/self/smaps_rollup", "r");
    while (totals && kib < 0 && fgets(line, sizeof line, totals))
        sscanf(line, "Pss: %ld", &kib);
    if (kib < 0)
        MPI_Abort(MPI_COMM_WORLD, 1);
    fclose(totals);
    return kib;
}

int main(int argc, char **argv)
{
    int me, size, length = argc > 1 ? atoi(argv[1]) : 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &me);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    int verified = length > 0 ? exchange(me, size, length) : 0;

    MPI_Barrier(MPI_COMM_WORLD);
    long memory = proportional_kib();
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank=%d verified=%d pss_kib=%ld\n", me, verified, memory);
    return MPI_Finalize();
}
