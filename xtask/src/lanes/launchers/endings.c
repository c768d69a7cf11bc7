/* Jobs that rank 1 brings to a bad end. Usage: endings crash|exit|alarm|threaded-alarm */
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void give_up(int signal) {
    (void)signal;
    MPI_Abort(MPI_COMM_WORLD, 42);
}

int main(int argc, char **argv) {
    const char *ending = argc > 1 ? argv[1] : "";
    int threaded = strcmp(ending, "threaded-alarm") == 0, level, rank, word;
    MPI_Init_thread(&argc, &argv, threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == 1) {
        if (strcmp(ending, "crash") == 0) raise(SIGSEGV);
        if (strcmp(ending, "exit") == 0) exit(0);
        /* The signal arrives inside the receive below. */
        signal(SIGALRM, give_up);
        ualarm(100000, 0);
    }
    /* Nothing is ever sent. A receive from rank 1 fails when it goes, and one from any rank does not. */
    int source = rank == 1 || strcmp(ending, "exit") == 0 ? MPI_ANY_SOURCE : 1;
    MPI_Recv(&word, 1, MPI_INT, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
