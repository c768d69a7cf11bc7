/* What the library may take of a program's stack and memory. Usage: resources single|multiple CASE */
#define _DEFAULT_SOURCE
#include "check.h"
#include <sys/resource.h>

int rank, size, next, prev;

enum { DEPTH = 100000, CONSTRUCTORS = 7 };

/* Wraps `inner`, which selects the first `ints` even-numbered ints. A struct adds the next. */
static MPI_Datatype wrap(MPI_Datatype inner, int constructor, int *ints) {
    MPI_Datatype outer;
    switch (constructor) {
    case 0: MPI_Type_contiguous(1, inner, &outer); break;
    case 1: MPI_Type_vector(1, 1, 3, inner, &outer); break;
    case 2: MPI_Type_indexed(2, (int[]){0, 1}, (int[]){5, 0}, inner, &outer); break;
    case 3: MPI_Type_create_indexed_block(1, 1, (int[]){0}, inner, &outer); break;
    case 4: MPI_Type_create_resized(inner, 0, 2 * *ints * sizeof(int), &outer); break;
    case 5: MPI_Type_dup(inner, &outer); break;
    default:
        MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 2 * (*ints)++ * sizeof(int)},
                               (MPI_Datatype[]){inner, MPI_INT}, &outer);
    }
    MPI_Type_free(&inner);
    return outer;
}

/* Two elements of `type` select the first `ints` even-numbered ints. It is freed while in use. */
static void use_and_free(MPI_Datatype type, int ints) {
    int *spread = pattern(rank, 2 * ints), *packed = pattern(-1, ints);
    MPI_Request request;
    MPI_Type_commit(&type);
    MPI_Sendrecv(spread, 2, type, next, 0, packed, ints, MPI_INT, prev, 0, WORLD, IGNORE);
    FOR(i, ints) EQ(packed[i], prev * 1000003 + 2 * i);
    MPI_Irecv(spread, 2, type, prev, 0, WORLD, &request);
    MPI_Type_free(&type);
    FOR(i, ints) packed[i] = -i;
    MPI_Send(packed, ints, MPI_INT, next, 0, WORLD);
    MPI_Wait(&request, IGNORE);
    FOR(i, 2 * ints) EQ(spread[i], i % 2 ? rank * 1000003 + i : -i / 2);
    free(spread), free(packed);
}

/* With each constructor alone, and then with all in turn. */
static void deep_datatypes(void) {
    FOR(only, CONSTRUCTORS + 1) {
        MPI_Datatype type;
        int ints = 2;
        MPI_Type_vector(ints, 1, 2, MPI_INT, &type);
        FOR(level, DEPTH) type = wrap(type, only < CONSTRUCTORS ? only : level % CONSTRUCTORS, &ints);
        type = wrap(type, 4, &ints);
        use_and_free(type, 2 * ints);
    }
}

/* The levels add ints and shorts in turn, so the signature is as deep as the datatype. */
static void deep_signature(void) {
    MPI_Datatype type, inner;
    MPI_Status status;
    MPI_Aint position = 0;
    int count, *values = pattern(0, DEPTH), *packed = pattern(0, DEPTH);
    MPI_Type_dup(MPI_INT, &type);
    FOR(level, DEPTH - 1) {
        inner = type;
        MPI_Type_create_struct(2, (int[]){1, level % 2 + 1},
                               (MPI_Aint[]){0, (level + 1) * sizeof(int)},
                               (MPI_Datatype[]){inner, level % 2 ? MPI_SHORT : MPI_INT}, &type);
        MPI_Type_free(&inner);
    }
    MPI_Type_commit(&type);
    MPI_Status_set_elements(&status, MPI_INT, 3);
    MPI_Get_elements(&status, type, &count);
    EQ(count, 4);
    MPI_Pack_external("external32", values, 1, type, packed, DEPTH * sizeof(int), &position);
    memset(values, 0, DEPTH * sizeof(int));
    MPI_Unpack_external("external32", packed, position, &(MPI_Aint){0}, values, 1, type);
    CHECK(is_pattern(values, 0, DEPTH));
    MPI_Type_free(&type);
    free(values), free(packed);
}

/* Each level has many blocks, which takes the most stack to walk. */
static void bushy_datatypes(void) {
    int places[16];
    FOR(i, LEN(places)) places[i] = i;
    FOR(levels, 4) {
        MPI_Datatype type, inner;
        int ints = 2;
        MPI_Type_vector(ints, 1, 2, MPI_INT, &inner);
        type = wrap(inner, 4, &ints);
        FOR(level, levels + 1) {
            inner = type, ints *= LEN(places);
            MPI_Type_create_indexed_block(LEN(places), 1, places, inner, &type);
            MPI_Type_free(&inner);
        }
        use_and_free(type, 2 * ints);
    }
}

static long peak_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss * 1024;
}

/* MPICH takes 16 bytes for each block. */
static void long_datatypes(void) {
    enum { BLOCKS = 10000000 };
    int *lens = pattern(0, BLOCKS), *places = pattern(0, BLOCKS), bytes;
    FOR(i, BLOCKS) lens[i] = 1 + i % 2, places[i] = 3 * i;
    long before = peak_bytes();
    FOR(form, 3) {
        MPI_Datatype type;
        if (form == 0) MPI_Type_indexed(BLOCKS, lens, places, MPI_INT, &type);
        if (form == 1) MPI_Type_indexed(BLOCKS, lens, places, MPI_SHORT_INT, &type);
        if (form == 2) MPI_Type_create_indexed_block(BLOCKS, 2, places, MPI_INT, &type);
        MPI_Type_commit(&type);
        MPI_Type_size(type, &bytes);
        EQ(bytes, BLOCKS * ((int[]){6, 9, 8})[form]);
        MPI_Type_free(&type);
    }
    CHECK(peak_bytes() - before < 16L * BLOCKS);
    free(lens), free(places);
}

/* A reduction takes a few MiB of scratch memory at most, however long its vector is. */
static void long_reductions(void) {
    enum { COUNT = 16 << 20 };
    int *in = pattern(0, COUNT), *out = pattern(0, COUNT), share = COUNT / size;
    long before = peak_bytes();
    MPI_Reduce_scatter_block(in, out, share, MPI_INT, MPI_SUM, WORLD);
    EQ(out[share - 1], size * ((rank + 1) * share - 1));
    MPI_Reduce(in, out, COUNT, MPI_INT, MPI_SUM, 1, WORLD);
    MPI_Allreduce(MPI_IN_PLACE, in, COUNT, MPI_INT, MPI_MAX, WORLD);
    CHECK(rank != 1 || out[COUNT - 1] == size * in[COUNT - 1]);
    CHECK(peak_bytes() - before < 8 << 20);
    free(in), free(out);
}

/* The library's allocations come through here. */
static _Thread_local long allocations;
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *malloc(size_t len) { return allocations++, __libc_malloc(len); }
void *calloc(size_t count, size_t len) { return allocations++, __libc_calloc(count, len); }
void *realloc(void *old, size_t len) { return allocations++, __libc_realloc(old, len); }

/* Once warm, no way of completing one of many requests allocates. With threads, a caller sets up a
 * few tables when it first has to wait for the background thread, which may be in any round. */
static void completions(void) {
    enum { REQUESTS = 500, WAYS = 4, FIRST_CONTENTION = 8 };
    int level;
    MPI_Query_thread(&level);
    long allowed = level == MPI_THREAD_MULTIPLE ? FIRST_CONTENTION : 0;
    MPI_Request requests[REQUESTS];
    int words[REQUESTS], indices[REQUESTS];
    CHECK(allocations > 0);
    FOR(round, 2 * WAYS) {
        FOR(i, REQUESTS) MPI_Irecv(words + i, 1, MPI_INT, rank, i, WORLD, requests + i);
        long before = allocations;
        FOR(i, REQUESTS) {
            int tag = i * 7 % REQUESTS, done = 0;
            MPI_Send(&i, 1, MPI_INT, rank, tag, WORLD);
            while (!done) switch (round % WAYS) {
                case 0: done = !MPI_Waitany(REQUESTS, requests, indices, IGNORE); break;
                case 1: MPI_Testany(REQUESTS, requests, indices, &done, IGNORE); break;
                case 2: MPI_Waitsome(REQUESTS, requests, &done, indices, MPI_STATUSES_IGNORE); break;
                default: MPI_Testsome(REQUESTS, requests, &done, indices, MPI_STATUSES_IGNORE);
            }
            CHECK(done == 1 && indices[0] == tag && words[tag] == i);
        }
        if (round >= WAYS) CHECK((allowed -= allocations - before) >= 0);
    }
}

/* A communicator goes some time after it is freed, whatever requests are pending meanwhile. */
static void freed_communicators(void) {
    MPI_Request pending, request;
    MPI_Comm kept, comm;
    int word = 0;
    MPI_Comm_dup(WORLD, &kept);
    MPI_Comm_set_errhandler(kept, MPI_ERRORS_RETURN);
    MPI_Irecv(NULL, 0, MPI_INT, rank, 0, kept, &pending);
    MPI_Send(&word, 1, MPI_INT, rank, 0, kept);
    MPI_Comm_free(&kept);
    long before = peak_bytes();
    FOR(i, 200000) {
        MPI_Comm_dup(WORLD, &comm);
        MPI_Irecv(&word, 1, MPI_INT, rank, 0, comm, &request);
        MPI_Send(&i, 1, MPI_INT, rank, 0, comm);
        MPI_Comm_free(&comm);
        MPI_Wait(&request, IGNORE);
        EQ(word, i);
    }
    CHECK(peak_bytes() - before < 2 << 20);
    FAILS(MPI_Wait(&pending, IGNORE), MPI_ERR_TRUNCATE);
}

int main(int argc, char **argv) {
    int known = 0;
    CHECK(argc == 3);
    start(thread_level(argv[1]));
#define CASE(name) if (!strcmp(argv[2], name) && (known = 1))
    CASE("deep-datatypes") on_small_stack(deep_datatypes), on_small_stack(bushy_datatypes);
    CASE("deep-datatypes") on_small_stack(deep_signature);
    CASE("long-datatypes") long_datatypes();
    CASE("long-reductions") long_reductions();
    CASE("completions") completions();
    CASE("freed-communicators") freed_communicators();
    MPI_Finalize();
    return !known;
}
