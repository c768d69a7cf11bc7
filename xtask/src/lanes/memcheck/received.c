/* For valgrind, on two ranks: all that has been received is initialised, and nothing else is.
 * Usage: received [read-beyond|leak] */
#include "../../../../mpi-abi/tests/c/check.h"

int rank, size, next, prev;

/* Inline, one packet, several, and a handshake. The last is long enough for its sender to help. */
static const int COUNTS[] = {1, 4, 100, 10000, 50000, 1 << 20};

/* Room for one int more than is sent, which stays uninitialised. */
static int *blank(int count) { return malloc((count + 1) * sizeof(int)); }

static int *exchange(int count, int receive_first) {
    int *out = pattern(rank, count), *in = blank(count);
    MPI_Request requests[2];
    if (receive_first) {
        MPI_Irecv(in, count + 1, MPI_INT, prev, 0, WORLD, &requests[0]);
        MPI_Barrier(WORLD);
    }
    MPI_Isend(out, count, MPI_INT, next, 0, WORLD, &requests[1]);
    if (!receive_first) {
        MPI_Probe(prev, 0, WORLD, IGNORE);
        MPI_Irecv(in, count + 1, MPI_INT, prev, 0, WORLD, &requests[0]);
    }
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    CHECK(is_pattern(in, prev, count));
    free(out);
    return in;
}

/* Every other int, through a derived datatype. */
static void scatter_and_reduce(int count) {
    int *out = pattern(rank, count), *spread = blank(2 * count), *sum = blank(count);
    MPI_Datatype alternate;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_vector(count, 1, 2, MPI_INT, &alternate);
    MPI_Type_commit(&alternate);
    MPI_Sendrecv(out, count, MPI_INT, next, 0, spread, 1, alternate, prev, 0, comm, IGNORE);
    MPI_Allreduce(out, sum, count, MPI_INT, MPI_SUM, comm);
    FOR(i, count) EQ(sum[i], out[i] + spread[2 * i]);
    MPI_Type_free(&alternate);
    MPI_Comm_free(&comm);
    free(out), free(spread), free(sum);
}

int main(int argc, char **argv) {
    const char *fault = argc > 1 ? argv[1] : "";
    start(MPI_THREAD_SINGLE);
    EQ(size, 2);
    FOR(i, LEN(COUNTS)) FOR(receive_first, 2) {
        int count = COUNTS[i], *in = exchange(count, receive_first);
        if (!strcmp(fault, "read-beyond") && count == 1 << 20 && in[count] == 7) puts("seven");
        if (strcmp(fault, "leak")) free(in);
    }
    scatter_and_reduce(10);
    scatter_and_reduce(50000);
    return MPI_Finalize();
}
