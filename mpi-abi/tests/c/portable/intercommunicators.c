/* Intercommunicators, between the first third of the world's ranks and the rest. */
#include "../check.h"
#include "forms.h"

/* This rank's number and side, the sizes of both sides, and their first ranks in the world. */
static int me, is_high, local, remote, first, their_first;

static MPI_Comm make_intercomm(void) {
    int low = (size + 2) / 3, got;
    MPI_Comm side, both;
    is_high = rank >= low, first = is_high * low, their_first = low - first, me = rank - first;
    local = is_high ? size - low : low, remote = size - local;
    MPI_Comm_split(WORLD, is_high, 0, &side);
    MPI_Intercomm_create(side, local - 1, WORLD, their_first + remote - 1, 5, &both);
    MPI_Comm_free(&side);
    MPI_Comm_test_inter(both, &got), CHECK(got);
    MPI_Comm_rank(both, &got), EQ(got, me);
    MPI_Comm_size(both, &got), EQ(got, local);
    MPI_Comm_remote_size(both, &got), EQ(got, remote);
    return both;
}

/* Checks that the remote group of `comm` is `count` ranks of the world, `step` apart. Frees it. */
static void remote_is(MPI_Comm comm, int count, int start, int step) {
    int all[MOST], got;
    MPI_Comm_remote_size(comm, &got), EQ(got, count);
    MPI_Allgather(&rank, 1, MPI_INT, all, 1, MPI_INT, comm);
    FOR(i, count) EQ(all[i], start + i * step);
    MPI_Comm_free(&comm);
}

TEST(an_intercommunicators_messages_go_to_the_other_side) {
    if (size == 1) return;
    MPI_Comm both = make_intercomm();
    MPI_Request sends[MOST];
    MPI_Status status;
    int got;
    FOR(i, remote) MPI_Isend(&rank, 1, MPI_INT, i, me, both, &sends[i]);
    FOR(i, remote) {
        MPI_Recv(&got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, both, &status);
        CHECK(status.MPI_SOURCE == status.MPI_TAG && got == their_first + status.MPI_SOURCE);
    }
    MPI_Waitall(remote, sends, MPI_STATUSES_IGNORE);
    MPI_Comm_set_errhandler(both, MPI_ERRORS_RETURN);
    FAILS(MPI_Send(&rank, 1, MPI_INT, remote, 0, both), MPI_ERR_RANK);
    FAILS(MPI_Scan(&rank, &got, 1, MPI_INT, MPI_SUM, both), MPI_ERR_COMM);
    MPI_Comm_free(&both);
}

TEST(an_intercommunicator_is_copied_split_and_merged) {
    if (size == 1) return;
    MPI_Comm both = make_intercomm(), new;
    MPI_Group ours, theirs, leader;
    MPI_Request request;
    int got;
    MPI_Comm_dup(both, &new);
    MPI_Comm_compare(both, new, &got), EQ(got, MPI_CONGRUENT);
    MPI_Comm_compare(both, WORLD, &got), EQ(got, MPI_UNEQUAL);
    remote_is(new, remote, their_first, 1);
    MPI_Comm_idup(both, &new, &request), MPI_Wait(&request, IGNORE);
    remote_is(new, remote, their_first, 1);

    MPI_Comm_split(both, 0, -me, &new), remote_is(new, remote, their_first + remote - 1, -1);
    MPI_Comm_split(both, me, 0, &new);
    if (me < remote) remote_is(new, 1, their_first + me, 1);
    else CHECK(new == MPI_COMM_NULL);

    MPI_Comm_group(both, &ours), MPI_Comm_remote_group(both, &theirs);
    MPI_Group_incl(ours, 1, (int[]){0}, &leader);
    MPI_Comm_create(both, leader, &new);
    if (me == 0) remote_is(new, 1, their_first, 1);
    else CHECK(new == MPI_COMM_NULL);
    MPI_Intercomm_create_from_groups(ours, 0, theirs, 0, "sides", MPI_INFO_NULL, MPI_ERRORS_ABORT,
                                     &new);
    remote_is(new, remote, their_first, 1);
    MPI_Group_free(&ours), MPI_Group_free(&theirs), MPI_Group_free(&leader);

    MPI_Intercomm_merge(both, is_high, &new);
    MPI_Comm_compare(new, WORLD, &got), EQ(got, MPI_CONGRUENT);
    MPI_Comm_free(&new);
    MPI_Intercomm_merge(both, !is_high, &new);
    MPI_Comm_rank(new, &got), EQ(got, is_high ? me : remote + me);
    MPI_Barrier(new);
    MPI_Comm_free(&new), MPI_Comm_disconnect(&both);
}

TEST(an_intercommunicators_collectives_cross_over) {
    if (size == 1) return;
    MPI_Comm both = make_intercomm();
    int ones[MOST], back[MOST], mine[MOST * MOST], all[MOST], one;
    int theirs = remote * their_first + remote * (remote - 1) / 2;
    FOR(i, remote) ones[i] = 1, back[i] = remote - 1 - i;
    FOR(i, LEN(mine)) mine[i] = 1000 * rank + i;
    FOR(form, FORMS) {
        /* The root is the last rank of one side. */
        int has_root = is_high == form % 2, is_root = has_root && me == local - 1;
        int root = is_root ? MPI_ROOT : has_root ? MPI_PROC_NULL : remote - 1;
        int sender = their_first + remote - 1;
        COLLECTIVE(Barrier, Ibarrier, both);
        one = rank;
        COLLECTIVE(Bcast, Ibcast, &one, 1, MPI_INT, root, both);
        EQ(one, has_root ? rank : sender);
        COLLECTIVE(Reduce, Ireduce, &rank, &one, 1, MPI_INT, MPI_SUM, root, both);
        if (is_root) EQ(one, theirs);
        COLLECTIVE(Gather, Igather, &rank, 1, MPI_INT, all, 1, MPI_INT, root, both);
        if (is_root) FOR(i, remote) EQ(all[i], their_first + i);
        COLLECTIVE(Gatherv, Igatherv, &me, 1, MPI_INT, all, ones, back, MPI_INT, root, both);
        if (is_root) FOR(i, remote) EQ(all[i], back[i]);
        COLLECTIVE(Scatter, Iscatter, mine, 1, MPI_INT, &one, 1, MPI_INT, root, both);
        if (!has_root) EQ(one, 1000 * sender + me);
        COLLECTIVE(Scatterv, Iscatterv, mine, ones, back, MPI_INT, &one, 1, MPI_INT, root, both);
        if (!has_root) EQ(one, 1000 * sender + local - 1 - me);

        COLLECTIVE(Allreduce, Iallreduce, &rank, &one, 1, MPI_INT, MPI_SUM, both);
        EQ(one, theirs);
        COLLECTIVE(Allgatherv, Iallgatherv, &me, 1, MPI_INT, all, ones, back, MPI_INT, both);
        FOR(i, remote) EQ(all[i], back[i]);
        COLLECTIVE(Alltoall, Ialltoall, mine, 1, MPI_INT, all, 1, MPI_INT, both);
        FOR(i, remote) EQ(all[i], 1000 * (their_first + i) + me);
        COLLECTIVE(Reduce_scatter_block, Ireduce_scatter_block, mine, all, remote, MPI_INT,
                   MPI_SUM, both);
        FOR(i, remote) EQ(all[i], 1000 * theirs + remote * (me * remote + i));
    }
    MPI_Comm_free(&both);
}
