/* Non-blocking and persistent collectives, scans, and MPI_Alltoallw. */
#include "../check.h"
#include "forms.h"

TEST(every_collective_has_three_forms) {
    int ones[MOST], back[MOST], mine[MOST], all[MOST], one, root = size - 1;
    int total = size * (size - 1) / 2;
    CHECK(size <= MOST);
    FOR(i, size) ones[i] = 1, back[i] = size - 1 - i, mine[i] = 100 * rank + i;
    FOR(form, FORMS) {
        COLLECTIVE(Barrier, Ibarrier, WORLD);
        one = rank;
        COLLECTIVE(Bcast, Ibcast, &one, 1, MPI_INT, root, WORLD);
        EQ(one, root);
        COLLECTIVE(Gather, Igather, &rank, 1, MPI_INT, all, 1, MPI_INT, root, WORLD);
        if (rank == root) FOR(i, size) EQ(all[i], i);
        COLLECTIVE(Gatherv, Igatherv, &rank, 1, MPI_INT, all, ones, back, MPI_INT, root, WORLD);
        if (rank == root) FOR(i, size) EQ(all[i], back[i]);
        COLLECTIVE(Scatter, Iscatter, mine, 1, MPI_INT, &one, 1, MPI_INT, root, WORLD);
        EQ(one, 100 * root + rank);
        COLLECTIVE(Scatterv, Iscatterv, mine, ones, back, MPI_INT, &one, 1, MPI_INT, 0, WORLD);
        EQ(one, back[rank]);
        COLLECTIVE(Allgather, Iallgather, mine, 1, MPI_INT, all, 1, MPI_INT, WORLD);
        FOR(i, size) EQ(all[i], 100 * i);
        COLLECTIVE(Allgatherv, Iallgatherv, &rank, 1, MPI_INT, all, ones, back, MPI_INT, WORLD);
        FOR(i, size) EQ(all[i], back[i]);
        COLLECTIVE(Alltoall, Ialltoall, mine, 1, MPI_INT, all, 1, MPI_INT, WORLD);
        FOR(i, size) EQ(all[i], 100 * i + rank);
        COLLECTIVE(Alltoallv, Ialltoallv, mine, ones, back, MPI_INT, all, ones, back, MPI_INT,
                   WORLD);
        FOR(i, size) EQ(all[back[i]], 100 * i + back[rank]);

        COLLECTIVE(Reduce, Ireduce, &rank, &one, 1, MPI_INT, MPI_SUM, root, WORLD);
        if (rank == root) EQ(one, total);
        COLLECTIVE(Allreduce, Iallreduce, mine, &one, 1, MPI_INT, MPI_MAX, WORLD);
        EQ(one, 100 * root);
        COLLECTIVE(Reduce_scatter, Ireduce_scatter, mine, &one, ones, MPI_INT, MPI_SUM, WORLD);
        EQ(one, 100 * total + size * rank);
        COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, mine, &one, 1, MPI_INT, MPI_MIN,
                   WORLD);
        EQ(one, rank);
        COLLECTIVE(Scan, Iscan, &rank, &one, 1, MPI_INT, MPI_SUM, WORLD);
        EQ(one, rank * (rank + 1) / 2);
        COLLECTIVE(Exscan, Iexscan, &rank, &one, 1, MPI_INT, MPI_SUM, WORLD);
        if (rank > 0) EQ(one, rank * (rank - 1) / 2);
    }
}

TEST(each_block_of_an_alltoallw_has_its_own_datatype) {
    int out[MOST][3], in[MOST][2], ones[MOST], counts[MOST], from[MOST], to[MOST];
    MPI_Datatype ends, pair, sent[MOST], received[MOST];
    MPI_Type_vector(2, 1, 2, MPI_INT, &ends), MPI_Type_commit(&ends);
    MPI_Type_contiguous(2, MPI_INT, &pair), MPI_Type_commit(&pair);
    FOR(i, size) {
        FOR(j, 3) out[i][j] = 100 * rank + 10 * i + j;
        ones[i] = 1, from[i] = i * sizeof *out, sent[i] = i % 2 ? ends : pair;
        counts[i] = 1 + i % 2, to[i] = (size - 1 - i) * sizeof *in;
        received[i] = i % 2 ? MPI_INT : pair;
    }
    FOR(form, FORMS) {
        memset(in, 0, sizeof in);
        COLLECTIVE(Alltoallw, Ialltoallw, out, ones, from, sent, in, counts, to, received, WORLD);
        FOR(i, size) FOR(j, 2) EQ(in[size - 1 - i][j], 100 * i + 10 * rank + j * (1 + rank % 2));
    }
    MPI_Alltoallw(MPI_IN_PLACE, NULL, NULL, NULL, in, counts, to, received, WORLD);
    FOR(i, size) EQ(in[size - 1 - i][0], 100 * rank + 10 * i);
    MPI_Type_free(&ends), MPI_Type_free(&pair);
}

TEST(collectives_are_under_way_together_and_outlive_their_handles) {
    enum { COUNT = 9, LONG = 100000 };
    int *data[COUNT], index;
    MPI_Request requests[COUNT];
    MPI_Datatype ints;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Type_contiguous(LONG, MPI_INT, &ints), MPI_Type_commit(&ints);
    /* Each rank starts only once the one before has. */
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, prev, 0, comm, IGNORE);
    FOR(i, COUNT) MPI_Ibcast(data[i] = pattern(rank, LONG), 1, ints, i % size, comm, &requests[i]);
    if (next > 0) MPI_Send(NULL, 0, MPI_INT, next, 0, comm);
    MPI_Barrier(comm);
    MPI_Type_free(&ints), MPI_Comm_free(&comm);
    FOR(i, COUNT) {
        MPI_Waitany(COUNT, requests, &index, IGNORE);
        CHECK(requests[index] == MPI_REQUEST_NULL && is_pattern(data[index], index % size, LONG));
        free(data[index]);
    }
}

/* The standard forbids this, but Open MPI and MPICH allow it, and programs count on it. */
TEST(blocking_and_non_blocking_collectives_have_an_order_each) {
    MPI_Request request;
    int sum, most;
    if (rank % 2) MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
    FOR(i, 5) MPI_Allreduce(&rank, &most, 1, MPI_INT, MPI_MAX, WORLD), EQ(most, size - 1);
    if (rank % 2 == 0) MPI_Iallreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD, &request);
    MPI_Wait(&request, IGNORE), EQ(sum, size * (size - 1) / 2);
}

TEST(persistent_collectives_start_again_and_in_any_order) {
    int in[2] = {0}, out[2];
    MPI_Request requests[2];
    FOR(i, 2) MPI_Allreduce_init(&in[i], &out[i], 1, MPI_INT, MPI_SUM, WORLD, MPI_INFO_NULL,
                                 &requests[i]);
    FOR(round, 3) {
        FOR(i, 2) in[i] = round + 10 * i;
        FOR(i, 2) MPI_Start(&requests[(i + rank) % 2]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        FOR(i, 2) EQ(out[i], size * in[i]);
    }
    FOR(i, 2) MPI_Request_free(&requests[i]);
}
