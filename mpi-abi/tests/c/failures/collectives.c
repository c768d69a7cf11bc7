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
COLLECTIVE(allgather, MPI_Allgather(OUT, n, INT, in, capacity, INT, comm), size,
           value(call, who, i))
COLLECTIVE(allgatherv, MPI_Allgatherv(OUT, n, INT, in, room, places, INT, comm), size,
           value(call, who, i))
COLLECTIVE(alltoall, MPI_Alltoall(OUT, n, INT, in, capacity, INT, comm), size,
           value(call, who, rank * n + i))
COLLECTIVE(alltoall_in_place, MPI_Alltoall(in_place(size * n), 0, INT, IN, capacity, INT, comm),
           size, value(call, who, rank * n + i))
COLLECTIVE(alltoallv, MPI_Alltoallv(OUT, counts, places, INT, in, room, places, INT, comm), size,
           value(call, who, rank * n + i))
COLLECTIVE(reduce, MPI_Reduce(OUT, in, capacity, INT, MPI_SUM, root, comm), rank == root,
           sum(call, i))
COLLECTIVE(reduce_in_order, MPI_Reduce(OUT, in, capacity, INT, first(), root, comm), rank == root,
           value(call, 0, i))
COLLECTIVE(allreduce, MPI_Allreduce(OUT, in, capacity, INT, MPI_SUM, comm), 1, sum(call, i))
COLLECTIVE(reduce_scatter, MPI_Reduce_scatter(OUT, in, room, INT, MPI_SUM, comm), 1,
           sum(call, rank * n + i))
COLLECTIVE(reduce_scatter_block, MPI_Reduce_scatter_block(OUT, in, capacity, INT, MPI_SUM, comm), 1,
           sum(call, rank * n + i))

static MPI_Request request;

static int wait_for(int code) { return code ? code : MPI_Wait(&request, IGNORE); }

static int start_once(int code) {
    if (code != MPI_SUCCESS) return code;
    code = wait_for(MPI_Start(&request));
    EQ(MPI_Request_free(&request), MPI_SUCCESS);
    return code;
}

COLLECTIVE(ialltoall, wait_for(MPI_Ialltoall(OUT, n, INT, in, capacity, INT, comm, &request)), size,
           value(call, who, rank * n + i))
COLLECTIVE(allreduce_init,
           start_once(MPI_Allreduce_init(OUT, in, capacity, INT, MPI_SUM, comm, MPI_INFO_NULL,
                                         &request)),
           1, sum(call, i))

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

static int comm_idup(const struct call *call) {
    MPI_Comm comm = MPI_COMM_NULL;
    int code = wait_for(MPI_Comm_idup(call->comm, call->flaw == NULL_BUFFER ? NULL : &comm,
                                      &request));
    return code ? code : use_new(code, &comm);
}

/* Every `step`th rank of the call's communicator, from `first` on. */
static MPI_Group some_ranks(const struct call *call, int first, int step) {
    MPI_Group all, some;
    MPI_Comm_group(call->comm, &all);
    MPI_Group_range_incl(all, 1, (int[][3]){{first, size - 1, step}}, &some);
    MPI_Group_free(&all);
    return some;
}

static int comm_create_group(const struct call *call) {
    MPI_Comm comm;
    return use_new(MPI_Comm_create_group(call->comm, some_ranks(call, 0, 1), 3, &comm), &comm);
}

static int intercomm_create(const struct call *call) {
    MPI_Group ours = some_ranks(call, rank % 2, 2), theirs = some_ranks(call, 1 - rank % 2, 2);
    MPI_Comm comm;
    int code = MPI_Intercomm_create_from_groups(ours, 0, theirs, 0, "", MPI_INFO_NULL,
                                                MPI_ERRORS_RETURN, &comm);
    return use_new(code, &comm);
}

#define ROW(name, flow) {#name, flow, name, 0}
#define MEMBERS_ONLY(name) {#name, ALL_TO_ALL, name, 1}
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
    ROW(ialltoall, ALL_TO_ALL),      ROW(allreduce_init, ALL_TO_ALL),
    ROW(comm_idup, ALL_TO_ALL),      MEMBERS_ONLY(comm_create_group),
    MEMBERS_ONLY(intercomm_create),  {NULL, ALL_TO_ALL, NULL, 0},
};
