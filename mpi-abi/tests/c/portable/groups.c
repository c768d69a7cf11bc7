/* Groups, and the communicators that are made from them. */
#include "../check.h"

static MPI_Group world_group(void) {
    MPI_Group group;
    MPI_Comm_group(WORLD, &group);
    return group;
}

/* Checks that `group` has the world's ranks `first`, `first + step` and so on, and frees it. */
static void has_ranks(MPI_Group group, int count, int first, int step) {
    MPI_Group world = world_group();
    int got, own = MPI_UNDEFINED;
    MPI_Group_size(group, &got);
    EQ(got, count);
    FOR(i, count) {
        MPI_Group_translate_ranks(group, 1, &i, world, &got);
        EQ(got, first + i * step);
        if (got == rank) own = i;
    }
    MPI_Group_rank(group, &got);
    EQ(got, own);
    MPI_Group_free(&group);
    CHECK(group == MPI_GROUP_NULL);
    MPI_Group_free(&world);
}

static MPI_Group range(int first, int last, int stride) {
    MPI_Group world = world_group(), group;
    MPI_Group_range_incl(world, 1, (int[][3]){{first, last, stride}}, &group);
    MPI_Group_free(&world);
    return group;
}

/* Checks the members of `comm` as `has_ranks` does, uses it, and frees it. */
static void comm_has_ranks(MPI_Comm comm, int count, int first, int step) {
    MPI_Group group;
    int sum;
    MPI_Comm_group(comm, &group);
    has_ranks(group, count, first, step);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, comm);
    EQ(sum, count * first + step * count * (count - 1) / 2);
    MPI_Comm_free(&comm);
}

TEST(groups_are_ordered_sets) {
    MPI_Group world = world_group(), evens = range(0, size - 1, 2);
    MPI_Group back = range(size - 1, 0, -1), new;
    int last = size - 1, result;
    MPI_Group_incl(world, 1, &last, &new), has_ranks(new, 1, last, 1);
    MPI_Group_excl(world, 1, &last, &new), has_ranks(new, size - 1, 0, 1);
    MPI_Group_range_excl(world, 1, (int[][3]){{0, last, 2}}, &new), has_ranks(new, size / 2, 1, 2);
    MPI_Group_difference(world, evens, &new), has_ranks(new, size / 2, 1, 2);
    MPI_Group_intersection(back, evens, &new), has_ranks(new, (size + 1) / 2, last / 2 * 2, -2);
    MPI_Group_union(back, evens, &new), has_ranks(new, size, last, -1);
    MPI_Group_union(MPI_GROUP_EMPTY, evens, &new), has_ranks(new, (size + 1) / 2, 0, 2);
    MPI_Group_incl(world, 0, NULL, &new);
    CHECK(new == MPI_GROUP_EMPTY);

    MPI_Group_compare(world, world, &result), EQ(result, MPI_IDENT);
    MPI_Group_compare(world, back, &result), EQ(result, size > 1 ? MPI_SIMILAR : MPI_IDENT);
    MPI_Group_compare(world, evens, &result), EQ(result, size > 1 ? MPI_UNEQUAL : MPI_IDENT);

    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Group_incl(world, 1, &size, &new), MPI_ERR_RANK);
    FAILS(MPI_Group_range_incl(world, 1, (int[][3]){{0, 0, 0}}, &new), MPI_ERR_ARG);
    FAILS(MPI_Group_size(MPI_GROUP_NULL, &result), MPI_ERR_GROUP);
    MPI_Group_free(&world), MPI_Group_free(&evens), MPI_Group_free(&back);
}

TEST(a_communicator_is_made_from_a_group) {
    int odd = rank % 2, count = (size + 1 - odd) / 2, top = odd + 2 * (count - 1);
    MPI_Group evens = range(0, size - 1, 2), alike = range(top, odd, -2);
    MPI_Comm comm;
    MPI_Comm_create(WORLD, evens, &comm);
    EQ(comm == MPI_COMM_NULL, odd);
    if (!odd) comm_has_ranks(comm, count, 0, 2);
    MPI_Comm_create(WORLD, alike, &comm), comm_has_ranks(comm, count, top, -2);
    MPI_Comm_create(WORLD, MPI_GROUP_EMPTY, &comm), CHECK(comm == MPI_COMM_NULL);

    /* The odd ranks make no call, and the tag matches no receive. */
    MPI_Request stray;
    int flag;
    MPI_Irecv(NULL, 0, MPI_INT, MPI_ANY_SOURCE, 7, WORLD, &stray);
    if (!odd) MPI_Comm_create_group(WORLD, evens, 7, &comm), comm_has_ranks(comm, count, 0, 2);
    MPI_Test(&stray, &flag, IGNORE), CHECK(!flag);
    MPI_Cancel(&stray), MPI_Wait(&stray, IGNORE);

    MPI_Errhandler handler;
    MPI_Comm_create_from_group(alike, "tagwire.test", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
    MPI_Comm_get_errhandler(comm, &handler), CHECK(handler == MPI_ERRORS_RETURN);
    MPI_Errhandler_free(&handler);
    comm_has_ranks(comm, count, top, -2);
    MPI_Group_free(&evens), MPI_Group_free(&alike);
}

TEST(a_split_by_type_finds_the_host) {
    MPI_Comm comm;
    MPI_Info info;
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_SHARED, -rank, MPI_INFO_NULL, &comm);
    comm_has_ranks(comm, size, size - 1, -1);
    MPI_Comm_split_type(WORLD, rank ? MPI_COMM_TYPE_SHARED : MPI_UNDEFINED, 0, MPI_INFO_NULL,
                        &comm);
    if (rank) comm_has_ranks(comm, size - 1, 1, 1);
    else CHECK(comm == MPI_COMM_NULL);
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_GUIDED, 0, MPI_INFO_NULL, &comm);
    CHECK(comm == MPI_COMM_NULL);
    MPI_Info_create(&info);
    MPI_Info_set(info, "mpi_hw_resource_type", "mpi_shared_memory");
    MPI_Comm_split_type(WORLD, MPI_COMM_TYPE_HW_GUIDED, 0, info, &comm);
    comm_has_ranks(comm, size, 0, 1);
    MPI_Info_free(&info);
}

TEST(duplications_do_not_block) {
    MPI_Comm comms[6];
    MPI_Request requests[6];
    int key, flag, *value;
    MPI_Comm_create_keyval(MPI_COMM_DUP_FN, MPI_COMM_NULL_DELETE_FN, &key, NULL);
    MPI_Comm_set_attr(WORLD, key, &rank);
    /* Each rank starts only once the one before has. */
    if (rank > 0) MPI_Recv(NULL, 0, MPI_INT, prev, 0, WORLD, IGNORE);
    FOR(i, 5) MPI_Comm_idup(WORLD, &comms[i], &requests[i]);
    MPI_Comm_delete_attr(WORLD, key);
    MPI_Comm_idup_with_info(WORLD, MPI_INFO_ENV, &comms[5], &requests[5]);
    if (next > 0) MPI_Send(NULL, 0, MPI_INT, next, 0, WORLD);
    /* The standard forbids this, but mpi4py does it. */
    MPI_Comm_set_errhandler(comms[0], MPI_ERRORS_ABORT);
    MPI_Waitall(6, requests, MPI_STATUSES_IGNORE);
    FOR(i, 6) {
        MPI_Comm_get_attr(comms[i], key, &value, &flag);
        CHECK(i < 5 ? flag && value == &rank : !flag);
        comm_has_ranks(comms[i], size, 0, 1);
    }
    MPI_Comm_free_keyval(&key);
}

TEST(a_disconnect_waits_for_freed_requests) {
    enum { COUNT = 1 << 20 };
    int *out = pattern(rank, COUNT), *in = pattern(-1, COUNT);
    MPI_Request request;
    MPI_Comm comm;
    MPI_Comm_dup(WORLD, &comm);
    MPI_Irecv(in, COUNT, MPI_INT, prev, 0, comm, &request), MPI_Request_free(&request);
    MPI_Isend(out, COUNT, MPI_INT, next, 0, comm, &request), MPI_Request_free(&request);
    MPI_Comm_disconnect(&comm);
    memset(out, 0, COUNT * sizeof *out);
    CHECK(is_pattern(in, prev, COUNT));
    free(out), free(in);
}

TEST(communicators_have_names_and_hints) {
    char name[MPI_MAX_OBJECT_NAME];
    MPI_Comm comm;
    MPI_Info info;
    int len;
    MPI_Comm_get_name(WORLD, name, &len), SHOW("%s %d", name, len);
    MPI_Comm_get_name(MPI_COMM_SELF, name, &len), SHOW("%s %d", name, len);
    MPI_Comm_get_info(WORLD, &info);
    MPI_Comm_dup_with_info(WORLD, info, &comm);
    MPI_Comm_set_info(comm, info);
    MPI_Info_free(&info);
    MPI_Comm_get_name(comm, name, &len), SHOW("'%s' %d", name, len);
    MPI_Comm_set_name(comm, " solver");
    MPI_Comm_get_name(comm, name, &len), SHOW("'%s' %d", name, len);
    MPI_Comm_disconnect(&comm), CHECK(comm == MPI_COMM_NULL);
    comm = WORLD;
    MPI_Comm_get_parent(&comm), CHECK(comm == MPI_COMM_NULL);
}
