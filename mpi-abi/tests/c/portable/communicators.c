/* Communicators, groups and attributes. */
#include "../check.h"

static int compare(MPI_Comm one, MPI_Comm other) {
    int result;
    MPI_Comm_compare(one, other, &result);
    return result;
}

TEST(a_split_renumbers_ranks) {
    MPI_Comm half, reversed, lone;
    MPI_Group whole, part;
    MPI_Status status;
    int me, n, got, there[3];
    MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    MPI_Comm_rank(half, &me);
    MPI_Comm_size(half, &n);
    CHECK(n == (size + 1 - rank % 2) / 2 && me == n - 1 - rank / 2);
    MPI_Sendrecv(&me, 1, MPI_INT, (me + 1) % n, 0, &got, 1, MPI_INT, MPI_ANY_SOURCE, 0, half, &status);
    CHECK(got == (me + n - 1) % n && status.MPI_SOURCE == got);
    MPI_Allreduce(&rank, &got, 1, MPI_INT, MPI_MIN, half);
    EQ(got, rank % 2);

    MPI_Comm_group(WORLD, &whole);
    MPI_Comm_group(half, &part);
    MPI_Group_translate_ranks(whole, 3, (int[]){rank, MPI_PROC_NULL, (rank ^ 1) % size}, part, there);
    CHECK(there[0] == me && there[1] == MPI_PROC_NULL);
    CHECK((rank ^ 1) == size || there[2] == MPI_UNDEFINED);
    MPI_Group_free(&whole), MPI_Group_free(&part);
    CHECK(part == MPI_GROUP_NULL);

    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Comm_split(WORLD, rank ? MPI_UNDEFINED : 5, 0, &lone);
    EQ(compare(half, half), MPI_IDENT);
    EQ(compare(WORLD, reversed), size > 1 ? MPI_SIMILAR : MPI_CONGRUENT);
    EQ(compare(WORLD, half), size > 1 ? MPI_UNEQUAL : MPI_CONGRUENT);
    CHECK(rank ? lone == MPI_COMM_NULL : compare(lone, MPI_COMM_SELF) == MPI_CONGRUENT);
    MPI_Comm_test_inter(half, &got);
    CHECK(!got);
    if (!rank) MPI_Comm_free(&lone);
    MPI_Comm_free(&half), MPI_Comm_free(&reversed);
    CHECK(half == MPI_COMM_NULL);
}

TEST(a_duplicate_has_its_own_messages_and_outlives_its_handle) {
    MPI_Comm uneven = MPI_COMM_NULL, copy;
    MPI_Request requests[2];
    int got[2], flag;
    if (rank == 0) MPI_Comm_dup(MPI_COMM_SELF, &uneven);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Comm_dup(WORLD, &copy);
    FAILS(MPI_Send(got, 1, MPI_INT, size, 0, copy), MPI_ERR_RANK);
    MPI_Irecv(got, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, requests);
    MPI_Irecv(got + 1, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, copy, requests + 1);
    MPI_Send(&(int){11}, 1, MPI_INT, next, 0, copy);
    MPI_Comm_free(&copy);
    MPI_Wait(requests + 1, IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(requests, &flag, IGNORE);
    CHECK(got[1] == 11 && !flag);
    MPI_Barrier(WORLD);
    MPI_Send(&(int){10}, 1, MPI_INT, next, 0, WORLD);
    MPI_Wait(requests, IGNORE);
    EQ(got[0], 10);
    if (rank == 0) MPI_Comm_free(&uneven);
}

TEST(requests_outlive_many_freed_communicators) {
    enum { COMMS = 100 };
    MPI_Request receives[COMMS], sends[COMMS];
    MPI_Status status;
    int got[COMMS], words[COMMS];
    FOR(i, COMMS) {
        MPI_Comm comm;
        int me, sign = i % 2 ? -1 : 1;
        MPI_Comm_split(WORLD, 0, sign * rank, &comm);
        MPI_Comm_rank(comm, &me);
        words[i] = me;
        MPI_Irecv(got + i, 1, MPI_INT, MPI_ANY_SOURCE, i, comm, receives + i);
        MPI_Issend(words + i, 1, MPI_INT, (me + 1) % size, i, comm, sends + i);
        MPI_Comm_free(&comm);
        if (i % 3 == 0) MPI_Wait(receives + i, IGNORE), MPI_Wait(sends + i, IGNORE);
    }
    FOR(i, COMMS) if (i % 3) {
        MPI_Wait(receives + i, &status);
        CHECK(status.MPI_SOURCE == got[i] && got[i] == (words[i] + size - 1) % size);
    }
    MPI_Waitall(COMMS, sends, MPI_STATUSES_IGNORE);
}

static int copy_next(MPI_Comm comm, int key, void *state, void *in, void *out, int *flag) {
    (void)comm, (void)key;
    SHOW("copy %s for %s", (char *)in, (char *)state);
    *(char **)out = (char *)in + 1;
    *flag = 1;
    return MPI_SUCCESS;
}

static int delete_aloud(MPI_Comm comm, int key, void *value, void *state) {
    (void)comm, (void)key;
    SHOW("delete %s for %s", (char *)value, (char *)state);
    return strcmp(value, "stubborn") ? MPI_SUCCESS : MPI_ERR_OTHER;
}

TEST(attributes_are_copied_and_deleted_by_their_callbacks) {
    MPI_Comm_copy_attr_function *copiers[] = {MPI_COMM_NULL_COPY_FN, MPI_COMM_DUP_FN, copy_next};
    MPI_Comm comm, copy;
    int keys[3], flag;
    char *value;
    MPI_Comm_dup(WORLD, &comm);
    FOR(i, 3) {
        MPI_Comm_create_keyval(copiers[i], i == 2 ? delete_aloud : MPI_COMM_NULL_DELETE_FN, keys + i, "state");
        MPI_Comm_set_attr(comm, keys[i], "first");
    }
    MPI_Comm_set_attr(comm, keys[2], "second");
    MPI_Comm_dup(comm, &copy);
    FOR(i, 3) {
        MPI_Comm_get_attr(copy, keys[i], &value, &flag);
        SHOW("the duplicate has %s", flag ? value : "nothing");
    }
    MPI_Comm_delete_attr(comm, keys[2]);
    MPI_Comm_get_attr(comm, keys[2], &value, &flag);
    CHECK(!flag);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    char stubborn[] = "stubborn";
    MPI_Comm_set_attr(comm, keys[2], stubborn);
    CHECK(MPI_Comm_delete_attr(comm, keys[2]) != MPI_SUCCESS);
    *stubborn = 'S';
    FOR(i, 3) MPI_Comm_free_keyval(keys + i);
    EQ(keys[0], MPI_KEYVAL_INVALID);
    MPI_Comm_free(&comm), MPI_Comm_free(&copy);
}
