/* The large-count forms. Each shares its code with the `int` form, so this checks their arguments. */
#include "../check.h"

TEST(large_count_sends) {
    static char room[4 * (MPI_BSEND_OVERHEAD + 16)];
    enum { SENDS = 10 };
    int *out = pattern(rank, 3), in[SENDS][3];
    MPI_Request sends[7], receives[SENDS];
    MPI_Recv_init_c(in[0], 3, MPI_INT, prev, 0, WORLD, receives);
    MPI_Start(receives);
    FOR(i, SENDS - 1) MPI_Irecv_c(in[i + 1], 3, MPI_INT, prev, 0, WORLD, receives + i + 1);
    MPI_Buffer_attach_c(room, sizeof room);
    MPI_Barrier(WORLD);
    MPI_Ssend_c(out, 3, MPI_INT, next, 0, WORLD);
    MPI_Rsend_c(out, 3, MPI_INT, next, 0, WORLD);
    MPI_Bsend_c(out, 3, MPI_INT, next, 0, WORLD);
    MPI_Send_init_c(out, 3, MPI_INT, next, 0, WORLD, sends);
    MPI_Ssend_init_c(out, 3, MPI_INT, next, 0, WORLD, sends + 1);
    MPI_Rsend_init_c(out, 3, MPI_INT, next, 0, WORLD, sends + 2);
    MPI_Bsend_init_c(out, 3, MPI_INT, next, 0, WORLD, sends + 3);
    MPI_Startall(4, sends);
    MPI_Issend_c(out, 3, MPI_INT, next, 0, WORLD, sends + 4);
    MPI_Irsend_c(out, 3, MPI_INT, next, 0, WORLD, sends + 5);
    MPI_Ibsend_c(out, 3, MPI_INT, next, 0, WORLD, sends + 6);
    FOR(i, LEN(sends)) MPI_Wait(sends + i, IGNORE);
    FOR(i, SENDS) MPI_Wait(receives + i, IGNORE), CHECK(is_pattern(in[i], prev, 3));
    FOR(i, 4) MPI_Request_free(sends + i);
    MPI_Request_free(receives);
    MPI_Count len = -1;
    MPI_Buffer_detach_c(&(void *){0}, &len);
    EQ(len, sizeof room);
    free(out);
}

TEST(large_count_exchanges) {
    FOR(form, 4) {
        int *out = pattern(rank, 3), *in = pattern(rank, 3);
        MPI_Request request = MPI_REQUEST_NULL;
        if (form == 0) MPI_Sendrecv_c(out, 3, MPI_INT, next, 0, in, 3, MPI_INT, prev, 0, WORLD, IGNORE);
        if (form == 1) MPI_Isendrecv_c(out, 3, MPI_INT, next, 0, in, 3, MPI_INT, prev, 0, WORLD, &request);
        if (form == 2) MPI_Sendrecv_replace_c(in, 3, MPI_INT, next, 0, prev, 0, WORLD, IGNORE);
        if (form == 3) MPI_Isendrecv_replace_c(in, 3, MPI_INT, next, 0, prev, 0, WORLD, &request);
        MPI_Wait(&request, IGNORE);
        CHECK(is_pattern(in, prev, 3));
        free(out), free(in);
    }
}

TEST(a_large_count_receive_of_a_probed_message) {
    int got = -1;
    MPI_Message message;
    MPI_Request requests[2];
    MPI_Isend(&rank, 1, MPI_INT, next, 0, WORLD, requests);
    MPI_Mprobe(prev, 0, WORLD, &message, IGNORE);
    MPI_Imrecv_c(&got, 1, MPI_INT, &message, requests + 1);
    FOR(i, 2) MPI_Wait(requests + i, IGNORE);
    EQ(got, prev);
}

TEST(large_count_collectives) {
    MPI_Count lens[size];
    MPI_Aint places[size];
    FOR(r, size) lens[r] = 1, places[r] = size - 1 - r;
    FOR(ragged, 2) {
        int all[size], other[size], own = -1;
#define AT(r) (ragged ? places[r] : (r))
        if (ragged) MPI_Gatherv_c(&rank, 1, MPI_INT, all, lens, places, MPI_INT, 0, WORLD);
        else MPI_Gather_c(&rank, 1, MPI_INT, all, 1, MPI_INT, 0, WORLD);
        if (rank == 0) FOR(r, size) EQ(all[AT(r)], r);
        if (ragged) MPI_Scatterv_c(all, lens, places, MPI_INT, &own, 1, MPI_INT, 0, WORLD);
        else MPI_Scatter_c(all, 1, MPI_INT, &own, 1, MPI_INT, 0, WORLD);
        EQ(own, rank);
        if (ragged) MPI_Allgatherv_c(&next, 1, MPI_INT, all, lens, places, MPI_INT, WORLD);
        else MPI_Allgather_c(&next, 1, MPI_INT, all, 1, MPI_INT, WORLD);
        FOR(r, size) EQ(all[AT(r)], (r + 1) % size);
        if (ragged) MPI_Alltoallv_c(all, lens, places, MPI_INT, other, lens, places, MPI_INT, WORLD);
        else MPI_Alltoall_c(all, 1, MPI_INT, other, 1, MPI_INT, WORLD);
        FOR(r, size) EQ(other[r], next);
        if (ragged) MPI_Reduce_scatter_c(other, &own, lens, MPI_INT, MPI_MAX, WORLD);
        else MPI_Reduce_scatter_block_c(other, &own, 1, MPI_INT, MPI_MAX, WORLD);
        EQ(own, size - 1);
    }
}

static void add(void *in, void *inout, MPI_Count *len, MPI_Datatype *datatype) {
    CHECK(*datatype == MPI_INT && *len <= 2);
    FOR(i, *len) ((int *)inout)[i] += ((int *)in)[i];
}

TEST(large_count_operations) {
    int one[] = {1, 2}, sum[] = {0, 0};
    MPI_Op op;
    MPI_Op_create_c(add, 1, &op);
    MPI_Reduce_c(one, sum, 2, MPI_INT, op, 0, WORLD);
    MPI_Reduce_local_c(one, sum, 2, MPI_INT, op);
    if (rank == 0) CHECK(sum[0] == size + 1 && sum[1] == 2 * size + 2);
    MPI_Op_free(&op);
}

TEST(large_count_datatypes_exceed_an_int) {
    const MPI_Count big = (MPI_Count)1 << 33, lens[] = {big, 2}, places[] = {-5, 2 * big};
    MPI_Datatype t[6];
    MPI_Type_contiguous_c(big, MPI_INT, t);
    MPI_Type_vector_c(3, big, big + 1, MPI_SHORT, t + 1);
    MPI_Type_indexed_c(2, lens, places, MPI_INT, t + 2);
    MPI_Type_create_indexed_block_c(2, big, places, MPI_DOUBLE, t + 3);
    MPI_Type_create_struct_c(2, lens, places, (MPI_Datatype[]){MPI_CHAR, MPI_BYTE}, t + 4);
    MPI_Type_create_resized_c(MPI_INT, -big, 3 * big, t + 5);
    FOR(i, LEN(t)) {
        MPI_Count bytes, packed, lb, extent;
        MPI_Type_commit(t + i);
        MPI_Type_size_c(t[i], &bytes);
        MPI_Pack_size_c(2, t[i], WORLD, &packed);
        MPI_Type_get_extent_c(t[i], &lb, &extent);
        CHECK(packed >= 2 * bytes);
        SHOW("large %d: size %lld, lb %lld, extent %lld", i, (long long)bytes, (long long)lb, (long long)extent);
        MPI_Type_free(t + i);
    }
}
