/* Messages that must be neither lost nor held up. Usage: delivery single|multiple CASE */
#define _DEFAULT_SOURCE
#include "check.h"

int rank, size, next, prev;

enum { LONG = 1 << 18 };

static int was_cancelled(MPI_Request *request) {
    MPI_Status status;
    int cancelled;
    EQ(MPI_Wait(request, &status), MPI_SUCCESS);
    MPI_Test_cancelled(&status, &cancelled);
    return cancelled;
}

static int is_waiting(int source, int tag) {
    int found;
    MPI_Iprobe(source, tag, WORLD, &found, IGNORE);
    return found;
}

static MPI_Request start_exchange(int replace, int *out, int *in, int n, int dest, int source) {
    MPI_Request request;
    memcpy(in, out, n * sizeof *in);
    if (replace) MPI_Isendrecv_replace(in, n, MPI_INT, dest, 0, source, 0, WORLD, &request);
    else MPI_Isendrecv(out, n, MPI_INT, dest, 0, in, n, MPI_INT, source, 0, WORLD, &request);
    return request;
}

/* Rank 0 cancels after rank 1 has done neither half, either half or both. */
static void cancel_exchange(int replace, int n, int received, int sent) {
    int *out = pattern(rank, n), *in = pattern(-1, n), over = 0;
    MPI_Request request = rank ? MPI_REQUEST_NULL : start_exchange(replace, out, in, n, 1, 1);
    FOR(cancelled, 2) {
        if (rank == 1 && received != cancelled) MPI_Recv(in, n, MPI_INT, 0, 0, WORLD, IGNORE);
        if (rank == 1 && sent != cancelled) MPI_Send(out, n, MPI_INT, 0, 0, WORLD);
        MPI_Barrier(WORLD);
        if (rank == 0 && !cancelled) {
            while (received && sent && !over) MPI_Request_get_status(request, &over, IGNORE);
            int code = MPI_Cancel(&request);
            /* A short send is over once it has left, and the receive may be too. */
            if (over || !sent) EQ(code, over ? MPI_SUCCESS : MPI_ERR_REQUEST);
        }
        MPI_Barrier(WORLD);
    }
    CHECK(!was_cancelled(&request) && is_pattern(in, !rank, n));
    free(out), free(in);
}

/* With MPI_PROC_NULL on one side there is only one half, which can be cancelled. */
static void cancel_half(int replace, int sends) {
    int *out = pattern(rank, LONG), *in = pattern(-1, LONG);
    int dest = sends ? next : MPI_PROC_NULL, source = sends ? MPI_PROC_NULL : prev;
    MPI_Request request = start_exchange(replace, out, in, LONG, dest, source);
    MPI_Barrier(WORLD);
    EQ(MPI_Cancel(&request), MPI_SUCCESS);
    CHECK(was_cancelled(&request));
    MPI_Barrier(WORLD);
    CHECK(!is_waiting(prev, 0));
    MPI_Barrier(WORLD);
    free(out), free(in);
}

static void cancelled_sendrecv(void) {
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    FOR(replace, 2) FOR(is_long, 2) FOR(done, 4)
        cancel_exchange(replace, is_long ? LONG : 1, done & 1, done >> 1);
    FOR(replace, 2) FOR(sends, 2) cancel_half(replace, sends);
}

/* Rank 0 takes back many sends, `batch` at a time, and from both ends in turn. */
static void cancel_many(int dest, int batch) {
    static MPI_Request requests[100000];
    if (rank == 0) FOR(i, LEN(requests)) {
        MPI_Request *request = requests + (i < LEN(requests) / 2 ? 2 * i : 2 * (LEN(requests) - i) - 1);
        MPI_Issend(&rank, 1, MPI_INT, dest, 0, WORLD, request);
    }
    MPI_Barrier(WORLD);
    for (int first = 0; rank == 0 && first < LEN(requests); first += batch) {
        FOR(i, batch) MPI_Cancel(requests + first + i);
        FOR(i, batch) CHECK(was_cancelled(requests + first + i));
    }
    MPI_Barrier(WORLD);
    CHECK(!is_waiting(0, 0));
    MPI_Barrier(WORLD);
}

/* Each wait is a round trip, which to another process takes a time slice on a busy machine. */
static void cancelled_sends(void) {
    cancel_many(0, 1);
    cancel_many(1, 100);
}

enum { FREED = 600, KINDS = 5 };

static int freed_count(int i) { return i % 97 == 96 ? LONG : 1 + i % 300; }

/* Posts and frees a receive of each kind in turn. One kind has a gap after every int. */
static void free_receive(int i, int *in, int n, int tag, MPI_Datatype spaced) {
    MPI_Request request;
    switch (i % KINDS) {
    case 0: MPI_Irecv(in, n, MPI_INT, 0, tag, WORLD, &request); break;
    case 1: MPI_Irecv(in, n, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &request); break;
    case 2: MPI_Irecv(in, n, spaced, 0, tag, WORLD, &request); break;
    case 3: MPI_Isendrecv(NULL, 0, MPI_INT, MPI_PROC_NULL, 0, in, n, MPI_INT, 0, tag, WORLD, &request); break;
    case 4: MPI_Recv_init(in, n, MPI_INT, 0, tag, WORLD, &request), MPI_Start(&request); break;
    }
    MPI_Request_free(&request);
}

/* Rank 0 sends to the last rank, to which it sends nothing in the barrier of MPI_Finalize.
 * Every rank also frees receives that nothing will match. */
static void freed_receives(void) {
    static int *buffers[FREED], never[KINDS][2];
    int last = size - 1;
    MPI_Datatype spaced;
    MPI_Request request;
    MPI_Type_create_resized(MPI_INT, 0, 2 * sizeof(int), &spaced);
    MPI_Type_commit(&spaced);
    FOR(i, FREED) buffers[i] = rank ? pattern(-1, 2 * freed_count(i)) : pattern(i, freed_count(i));
    if (rank == last) FOR(i, FREED) free_receive(i, buffers[i], freed_count(i), i, spaced);
    FOR(i, KINDS) free_receive(i, never[i], 1, FREED, spaced);
    MPI_Type_free(&spaced);
    MPI_Barrier(WORLD);
    if (rank == 0) FOR(i, FREED) {
        MPI_Isend(buffers[i], freed_count(i), MPI_INT, last, i, WORLD, &request);
        MPI_Request_free(&request);
    }
    EQ(MPI_Finalize(), MPI_SUCCESS);
    if (rank == last) FOR(i, FREED) {
        if (i % KINDS == 2) FOR(at, freed_count(i)) buffers[i][at] = buffers[i][2 * at];
        CHECK(is_pattern(buffers[i], i, freed_count(i)));
    }
    FOR(i, KINDS) EQ(never[i][0], 0);
    exit(0);
}

/* The sender makes no call between its sends, and the buffer holds fewer than half of them. */
static void paced_bsends(void) {
    int len = 40 * (LONG * sizeof(int) + MPI_BSEND_OVERHEAD), *data = pattern(rank, LONG);
    void *buffer = malloc(len);
    MPI_Buffer_attach(buffer, len);
    MPI_Barrier(WORLD);
    FOR(i, 100) {
        if (rank == 0) MPI_Bsend(data, LONG, MPI_INT, 1, i, WORLD), usleep(25000);
        else MPI_Recv(data, LONG, MPI_INT, 0, i, WORLD, IGNORE), CHECK(is_pattern(data, 0, LONG));
    }
    MPI_Buffer_detach(&buffer, &len);
    free(buffer), free(data);
}

/* Two ranks send each other a megabyte before they receive, however many others are idle. */
static void head_to_head(void) {
    enum { MESSAGES = 10000, INTS = 25 };
    if (rank > 1) return;
    int *out = pattern(rank, INTS), in[INTS];
    FOR(i, MESSAGES) MPI_Send(out, INTS, MPI_INT, !rank, i, WORLD);
    FOR(i, MESSAGES) {
        MPI_Recv(in, INTS, MPI_INT, !rank, i, WORLD, IGNORE);
        CHECK(is_pattern(in, !rank, INTS));
    }
    free(out);
}

int main(int argc, char **argv) {
    int known = 0;
    CHECK(argc == 3);
    start(thread_level(argv[1]));
    alarm(120);
#define CASE(name) if (!strcmp(argv[2], name) && (known = 1))
    CASE("cancelled-sendrecv") cancelled_sendrecv();
    CASE("cancelled-sends") cancelled_sends();
    CASE("freed-receives") freed_receives();
    CASE("paced-bsends") paced_bsends();
    CASE("head-to-head") head_to_head();
    MPI_Finalize();
    return !known;
}
