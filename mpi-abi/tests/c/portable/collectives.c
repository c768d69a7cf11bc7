/* Collectives: short and long, from each root, and in place. */
#include "../check.h"

static const int counts[] = {0, 3, 20000};
#define EACH_CASE FOR(c, LEN(counts)) FOR(in_place, 2) for (int n = counts[c], once = 1; once--;)
#define UNLESS_IN_PLACE(buffer) (in_place ? MPI_IN_PLACE : (buffer))

/* Unequal blocks, some empty, in reverse order and with gaps. Returns the room that they need. */
static int arrange(int n, int skew, int *lens, int *places) {
    int end = 0;
    for (int r = size - 1; r >= 0; r--) {
        lens[r] = n * ((r + skew) % 3);
        places[r] = end + 1;
        end += lens[r] + 1;
    }
    return end;
}

TEST(broadcast_gather_and_scatter) {
    EACH_CASE FOR(root, size) {
        if (n != 3 && root != size / 2) continue;
        int *own = pattern(rank, n), *all = pattern(-1, n * size), *block = all + n * rank;
        int hidden = in_place && rank == root;
        if (hidden) memcpy(block, own, n * sizeof *own);
        MPI_Gather(hidden ? MPI_IN_PLACE : own, n, MPI_INT, all, n, MPI_INT, root, WORLD);
        if (rank == root) FOR(r, size) CHECK(is_pattern(all + n * r, r, n));
        memset(own, 0, n * sizeof *own);
        MPI_Scatter(all, n, MPI_INT, hidden ? MPI_IN_PLACE : own, n, MPI_INT, root, WORLD);
        CHECK(is_pattern(hidden ? block : own, rank, n));
        if (in_place) MPI_Bcast_c(all, n * size, MPI_INT, root, WORLD);
        else MPI_Bcast(all, n * size, MPI_INT, root, WORLD);
        FOR(r, size) CHECK(is_pattern(all + n * r, r, n));
        free(own), free(all);
    }
}

TEST(gather_and_scatter_of_unequal_blocks) {
    EACH_CASE {
        int lens[size], places[size], root = size - 1, hidden = in_place && rank == root;
        int *all = pattern(-1, arrange(n, 1, lens, places)), len = lens[rank];
        int *own = pattern(rank, len);
        if (hidden) memcpy(all + places[rank], own, len * sizeof *own);
        MPI_Gatherv(hidden ? MPI_IN_PLACE : own, len, MPI_INT, all, lens, places, MPI_INT, root, WORLD);
        if (rank == root) FOR(r, size) CHECK(is_pattern(all + places[r], r, lens[r]) && all[places[r] - 1] < 0);
        memset(own, 0, len * sizeof *own);
        MPI_Scatterv(all, lens, places, MPI_INT, hidden ? MPI_IN_PLACE : own, len, MPI_INT, root, WORLD);
        CHECK(hidden || is_pattern(own, rank, len));
        free(own), free(all);
    }
}

TEST(allgather) {
    EACH_CASE {
        int lens[size], places[size], *own = pattern(rank, 2 * n);
        int *all = pattern(-1, n * size), *ragged = pattern(-1, arrange(n, 2, lens, places));
        if (in_place) memcpy(all + n * rank, own, n * sizeof *own);
        if (in_place) memcpy(ragged + places[rank], own, lens[rank] * sizeof *own);
        MPI_Allgather(UNLESS_IN_PLACE(own), n, MPI_INT, all, n, MPI_INT, WORLD);
        MPI_Allgatherv(UNLESS_IN_PLACE(own), lens[rank], MPI_INT, ragged, lens, places, MPI_INT, WORLD);
        FOR(r, size) CHECK(is_pattern(all + n * r, r, n) && is_pattern(ragged + places[r], r, lens[r]));
        free(own), free(all), free(ragged);
    }
}

TEST(alltoall) {
    EACH_CASE FOR(ragged, 2) {
        int lens[size], places[size], room = ragged ? arrange(n, rank, lens, places) : n * size;
        int *out = pattern(-1, room), *in = in_place ? out : pattern(-1, room);
        if (!ragged) FOR(r, size) lens[r] = n, places[r] = n * r;
        FOR(r, size) FOR(i, lens[r]) out[places[r] + i] = (rank * size + r) * 1000003 + i;
        if (ragged) MPI_Alltoallv(UNLESS_IN_PLACE(out), lens, places, MPI_INT, in, lens, places, MPI_INT, WORLD);
        else MPI_Alltoall(UNLESS_IN_PLACE(out), n, MPI_INT, in, n, MPI_INT, WORLD);
        FOR(r, size) CHECK(is_pattern(in + places[r], r * size + rank, lens[r]));
        if (!in_place) free(in);
        free(out);
    }
}

TEST(a_gather_into_columns_transposes) {
    int row[] = {rank, rank + 100}, matrix[2][size];
    MPI_Datatype strided, column;
    MPI_Type_vector(2, 1, size, MPI_INT, &strided);
    MPI_Type_create_resized(strided, 0, sizeof(int), &column);
    MPI_Type_commit(&column);
    MPI_Gather(row, 2, MPI_INT, matrix, 1, column, 0, WORLD);
    if (rank == 0) FOR(r, size) CHECK(matrix[0][r] == r && matrix[1][r] == r + 100);
    memset(matrix, 0, sizeof matrix);
    MPI_Allgather(row, 2, MPI_INT, matrix, 1, column, WORLD);
    FOR(r, size) CHECK(matrix[0][r] == r && matrix[1][r] == r + 100);
    MPI_Type_free(&strided), MPI_Type_free(&column);
}

/* Whether `data` is the sum of all ranks' patterns, from element `first` on. */
static int is_sum(const int *data, int first, int count) {
    FOR(i, count) if (data[i] != size * (size - 1) / 2 * 1000003 + size * (first + i)) return 0;
    return 1;
}

TEST(reductions) {
    EACH_CASE FOR(form, 5) {
        int lens[size], first = 0, root = size / 2, *out = pattern(rank, 2 * n * size);
        int *in = pattern(in_place ? rank : -1, 2 * n * size);
        const void *from = UNLESS_IN_PLACE(out);
        FOR(r, size) lens[r] = form == 4 ? n * ((r + 1) % 3) : n;
        if (form > 2) FOR(r, rank) first += lens[r];
        if (form == 0) MPI_Reduce(rank == root ? from : out, in, n, MPI_INT, MPI_SUM, root, WORLD);
        if (form == 1) MPI_Allreduce(from, in, n, MPI_INT, MPI_SUM, WORLD);
        if (form == 2) MPI_Allreduce_c(from, in, n, MPI_INT, MPI_SUM, WORLD);
        if (form == 3) MPI_Reduce_scatter_block(from, in, n, MPI_INT, MPI_SUM, WORLD);
        if (form == 4) MPI_Reduce_scatter(from, in, lens, MPI_INT, MPI_SUM, WORLD);
        CHECK((form == 0 && rank != root) || is_sum(in, first, lens[rank]));
        CHECK(is_pattern(out, rank, 2 * n * size));
        free(out), free(in);
    }
}

/* A stretch of ranks, in a datatype with a hole and a lower bound. Joining does not commute. */
struct stretch {
    int before, low, hole, high;
};

static void join(void *in, void *inout, int *len, MPI_Datatype *datatype) {
    struct stretch *left = in, *right = inout;
    (void)datatype;
    FOR(i, *len) right[i].low = left[i].high + 1 == right[i].low ? left[i].low : -9;
}

TEST(an_operation_that_does_not_commute_goes_in_rank_order) {
    MPI_Datatype fields, type;
    MPI_Op op;
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 3}, MPI_INT, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(struct stretch), &type);
    MPI_Type_commit(&type);
    MPI_Op_create(join, 0, &op);
    FOR(form, size + 2) {
        struct stretch out[size], in[size];
        FOR(i, size) out[i] = (struct stretch){1, rank, 1, rank}, in[i] = (struct stretch){2, -1, 2, -1};
        if (form < size) MPI_Reduce(out, in, size, type, op, form, WORLD);
        if (form == size) MPI_Allreduce(out, in, size, type, op, WORLD);
        if (form > size) MPI_Reduce_scatter_block(out, in, 1, type, op, WORLD);
        if (form < size && form != rank) continue;
        const struct stretch all = {2, 0, 2, size - 1};
        FOR(i, form > size ? 1 : size) EQ(memcmp(in + i, &all, sizeof all) ? form : -1, -1);
    }
    MPI_Op_free(&op);
    CHECK(op == MPI_OP_NULL);
    MPI_Type_free(&fields), MPI_Type_free(&type);
}

/* Long enough for several segments. The second datatype takes the whole struct, and so has no gaps. */
TEST(a_long_vector_goes_through_the_programs_operation_in_rank_order) {
    enum { COUNT = 70001 };
    struct stretch *out = malloc(COUNT * sizeof *out), *in = malloc(COUNT * sizeof *in);
    MPI_Datatype fields, types[2];
    MPI_Op op;
    MPI_Type_create_indexed_block(2, 1, (int[]){1, 3}, MPI_INT, &fields);
    MPI_Type_create_resized(fields, 0, sizeof(struct stretch), types);
    MPI_Type_contiguous(4, MPI_INT, types + 1);
    MPI_Op_create(join, 0, &op);
    FOR(t, 2) {
        MPI_Type_commit(types + t);
        FOR(in_place, 2) FOR(root, 2) {
            FOR(i, COUNT) out[i] = in[i] = (struct stretch){2, rank + i, 2, rank + i};
            if (!root) MPI_Allreduce(UNLESS_IN_PLACE(out), in, COUNT, types[t], op, WORLD);
            else if (rank == size - 1) MPI_Reduce(UNLESS_IN_PLACE(out), in, COUNT, types[t], op, rank, WORLD);
            else MPI_Reduce(out, NULL, COUNT, types[t], op, size - 1, WORLD);
            if (!root || rank == size - 1) FOR(i, COUNT) CHECK(in[i].low == i && in[i].high == size - 1 + i);
        }
        FOR(i, COUNT) in[i].low = rank + i + 1;
        MPI_Reduce_local(out, in, COUNT, types[t], op);
        FOR(i, COUNT) EQ(in[i].low, rank + i);
        MPI_Type_free(types + t);
    }
    MPI_Op_free(&op), MPI_Type_free(&fields);
    free(out), free(in);
}

TEST(long_vectors_of_padded_pairs_are_reduced) {
    enum { COUNT = 30001 };
    struct { double value; int index; } *pairs = malloc(2 * COUNT * sizeof *pairs), *best = pairs + COUNT;
    FOR(i, COUNT) pairs[i].value = (rank + i) % size, pairs[i].index = rank;
    MPI_Allreduce(pairs, best, COUNT, MPI_DOUBLE_INT, MPI_MINLOC, WORLD);
    MPI_Reduce_local(best, pairs, COUNT, MPI_DOUBLE_INT, MPI_MINLOC);
    FOR(i, COUNT) CHECK(pairs[i].value == 0 && (pairs[i].index + i) % size == 0);
    free(pairs);
}

TEST(blocks_may_lie_before_the_buffers_address) {
    int lens[size], places[size], all[size];
    FOR(r, size) lens[r] = 1, places[r] = -r, all[r] = -1;
    MPI_Gatherv(&rank, 1, MPI_INT, all + size - 1, lens, places, MPI_INT, 0, WORLD);
    if (rank == 0) FOR(r, size) EQ(all[size - 1 - r], r);
}
