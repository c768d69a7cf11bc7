#include "collectives.h"

enum { MAX_RANKS = 16, MAX_COUNT = 20000 };
static int out[MAX_RANKS * MAX_COUNT], in[MAX_RANKS * MAX_COUNT];
static int counts[MAX_RANKS], room[MAX_RANKS], places[MAX_RANKS];

/* The library takes its scratch memory from calloc, so this is where memory runs out. */
void *__libc_calloc(size_t count, size_t bytes);
static _Thread_local size_t refused_from;

void *calloc(size_t count, size_t bytes) {
    return refused_from && count * bytes >= refused_from ? NULL : __libc_calloc(count, bytes);
}

/* Element `i` of what rank `who` sends. */
static int value(const struct call *call, int who, int i) {
    return call->serial * 7919 + who * 1000003 + i;
}

/* Fills the buffers, and gives the number of ints that a block of this rank has room for. */
static int prepare(const struct call *call) {
    int n = call->count, capacity = call->flaw == TOO_SHORT ? n - 1 : n;
    CHECK(size <= MAX_RANKS && n <= MAX_COUNT);
    FOR(i, size * n) out[i] = value(call, rank, i), in[i] = -1;
    FOR(who, size) counts[who] = n, room[who] = capacity, places[who] = who * n;
    if (call->flaw == NO_MEMORY) refused_from = n * sizeof(int);
    return capacity;
}

#define OUT (call->flaw == NULL_BUFFER ? NULL : out)
#define IN (call->flaw == NULL_BUFFER ? NULL : in)

/* Defines a collective that makes `CALL`, after which `in` must hold `BLOCKS` blocks, with element
 * `i` of block `who` equal to `WANTED`. */
#define COLLECTIVE(name, CALL, BLOCKS, WANTED)                                                     \
    static int name(const struct call *call) {                                                     \
        int n = call->count, root = call->root, capacity = prepare(call);                          \
        MPI_Comm comm = call->comm;                                                                \
        (void)root, (void)capacity;                                                                \
        int code = CALL;                                                                           \
        refused_from = 0;                                                                          \
        if (code == MPI_SUCCESS) FOR(who, BLOCKS) FOR(i, n) EQ(in[who * n + i], WANTED);           \
        return code;                                                                               \
    }

static int sum(const struct call *call, int i) {
    int total = 0;
    FOR(who, size) total += value(call, who, i);
    return total;
}

static int *in_place(int count) { return memcpy(in, out, count * sizeof *in), MPI_IN_PLACE; }

/* An operation that does not commute takes another way to the root. */
static void keep_left(void *left, void *right, int *count, MPI_Datatype *type) {
    (void)type;
    memcpy(right, left, *count * sizeof(int));
}

static MPI_Op first(void) {
    static MPI_Op op;
    if (!op) MPI_Op_create(keep_left, 0, &op);
    return op;
}

#define INT MPI_INT
COLLECTIVE(barrier, MPI_Barrier(comm), 0, 0)
COLLECTIVE(bcast, MPI_Bcast(rank == root ? OUT : IN, rank == root ? n : capacity, INT, root, comm),
           rank != root, value(call, root, i))
COLLECTIVE(gather, MPI_Gather(OUT, n, INT, in, capacity, INT, root, comm), rank == root ? size : 0,
           value(call, who, i))
COLLECTIVE(gatherv, MPI_Gatherv(OUT, n, INT, in, room, places, INT, root, comm),
           rank == root ? size : 0, value(call, who, i))
COLLECTIVE(scatter, MPI_Scatter(out, n, INT, IN, capacity, INT, root, comm), 1,
           value(call, root, rank * n + i))
COLLECTIVE(scatterv, MPI_Scatterv(out, counts, places, INT, IN, capacity, INT, root, comm), 1,
           value(call, root, rank * n + i))
COLLECTIVE(allgather, MPI_Allgather(OUT, n, INT, in, capacity, INT, comm), size, value(call, who, i))
COLLECTIVE(allgatherv, MPI_Allgatherv(OUT, n, INT, in, room, places, INT, comm), size,
           value(call, who, i))
COLLECTIVE(alltoall, MPI_Alltoall(OUT, n, INT, in, capacity, INT, comm), size,
           value(call, who, rank * n + i))
COLLECTIVE(alltoall_in_place, MPI_Alltoall(in_place(size * n), 0, INT, IN, capacity, INT, comm), size,
           value(call, who, rank * n + i))
COLLECTIVE(alltoallv, MPI_Alltoallv(OUT, counts, places, INT, in, room, places, INT, comm), size,
           value(call, who, rank * n + i))
COLLECTIVE(reduce, MPI_Reduce(OUT, in, capacity, INT, MPI_SUM, root, comm), rank == root, sum(call, i))
COLLECTIVE(reduce_in_order, MPI_Reduce(OUT, in, capacity, INT, first(), root, comm), rank == root,
           value(call, 0, i))
COLLECTIVE(allreduce, MPI_Allreduce(OUT, in, capacity, INT, MPI_SUM, comm), 1, sum(call, i))
COLLECTIVE(reduce_scatter, MPI_Reduce_scatter(OUT, in, room, INT, MPI_SUM, comm), 1,
           sum(call, rank * n + i))
COLLECTIVE(reduce_scatter_block, MPI_Reduce_scatter_block(OUT, in, capacity, INT, MPI_SUM, comm), 1,
           sum(call, rank * n + i))

/* A new communicator must not leave a rank waiting either, even if another member never got it. */
static int use_new(int code, MPI_Comm *comm) {
    if (code != MPI_SUCCESS) return EQ(*comm, MPI_COMM_NULL), code;
    code = MPI_Barrier(*comm);
    EQ(MPI_Comm_free(comm), MPI_SUCCESS);
    return code;
}

static int comm_dup(const struct call *call) {
    MPI_Comm comm = MPI_COMM_NULL;
    return use_new(MPI_Comm_dup(call->comm, call->flaw == NULL_BUFFER ? NULL : &comm), &comm);
}

static int comm_split(const struct call *call) {
    MPI_Comm comm;
    int color = call->flaw == NULL_BUFFER ? -7 : rank % 2;
    return use_new(MPI_Comm_split(call->comm, color, -rank, &comm), &comm);
}

#define ROW(name, flow) {#name, flow, name}
const struct collective collectives[] = {
    ROW(barrier, ALL_TO_ALL),        ROW(bcast, FROM_ROOT),
    ROW(gather, TO_ROOT),            ROW(gatherv, TO_ROOT),
    ROW(scatter, FROM_ROOT),         ROW(scatterv, FROM_ROOT),
    ROW(allgather, ALL_TO_ALL),      ROW(allgatherv, ALL_TO_ALL),
    ROW(alltoall, ALL_TO_ALL),       ROW(alltoall_in_place, ALL_TO_ALL),
    ROW(alltoallv, ALL_TO_ALL),      ROW(reduce, TO_ROOT),
    ROW(reduce_in_order, TO_ROOT),   ROW(allreduce, ALL_TO_ALL),
    ROW(reduce_scatter, ALL_TO_ALL), ROW(reduce_scatter_block, ALL_TO_ALL),
    ROW(comm_dup, ALL_TO_ALL),       ROW(comm_split, ALL_TO_ALL),
    {NULL, ALL_TO_ALL, NULL},
};
