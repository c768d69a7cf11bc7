/* Sends, receives and probes. */
#include "../check.h"

static const int counts[] = {0, 1, 33, 5000, 300000};

TEST(messages_arrive_whole_in_every_mode) {
    int (*const blocking[])(const void *, int, MPI_Datatype, int, int, MPI_Comm) = {
        MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend};
    int (*const immediate[])(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *) = {
        MPI_Isend, MPI_Issend, MPI_Irsend, MPI_Ibsend};
    int room = 2 * (300000 * 4 + MPI_BSEND_OVERHEAD), len;
    char *attached = malloc(room), *detached;
    MPI_Buffer_attach(attached, room);
    FOR(c, LEN(counts)) {
        int count = counts[c], *out = pattern(rank, count), *in[8];
        MPI_Request requests[12];
        MPI_Status statuses[12];
        FOR(i, 8) MPI_Irecv(in[i] = pattern(-1, count), count, MPI_INT, prev, i, WORLD, requests + i);
        MPI_Barrier(WORLD);
        FOR(i, 4) blocking[i](out, count, MPI_INT, next, i, WORLD);
        FOR(i, 4) immediate[i](out, count, MPI_INT, next, 4 + i, WORLD, requests + 8 + i);
        MPI_Waitall(12, requests, statuses);
        FOR(i, 12) CHECK(requests[i] == MPI_REQUEST_NULL);
        FOR(i, 8) {
            CHECK(statuses[i].MPI_SOURCE == prev && statuses[i].MPI_TAG == i);
            CHECK(count_of(statuses + i, MPI_INT) == count && is_pattern(in[i], prev, count));
            free(in[i]);
        }
        free(out);
    }
    MPI_Buffer_detach(&detached, &len);
    CHECK(detached == attached && len == room);
    free(attached);
}

TEST(a_buffered_send_needs_no_receive_but_needs_room) {
    int count = 100000, room, *data = pattern(rank, 2 * count);
    MPI_Pack_size(count, MPI_INT, WORLD, &room);
    void *attached = malloc(room += MPI_BSEND_OVERHEAD);
    MPI_Buffer_attach(attached, room);
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Bsend(data, 2 * count, MPI_INT, next, 0, WORLD), MPI_ERR_BUFFER);
    CHECK(MPI_Buffer_attach(data, 1000) != MPI_SUCCESS);
    EQ(MPI_Bsend(data, count, MPI_INT, next, 0, WORLD), MPI_SUCCESS);
    memset(data, 0, count * sizeof *data);
    MPI_Barrier(WORLD);
    MPI_Recv(data, count, MPI_INT, prev, 0, WORLD, IGNORE);
    CHECK(is_pattern(data, prev, count));
    MPI_Buffer_detach(&attached, &room);
    free(attached), free(data);
}

TEST(a_synchronous_send_waits_for_its_receive) {
    MPI_Request request;
    int flag, got;
    MPI_Issend(&rank, 1, MPI_INT, next, 0, WORLD, &request);
    MPI_Probe(prev, 0, WORLD, IGNORE);
    MPI_Barrier(WORLD);
    MPI_Test(&request, &flag, IGNORE);
    CHECK(!flag);
    MPI_Barrier(WORLD);
    MPI_Recv(&got, 1, MPI_INT, prev, 0, WORLD, IGNORE);
    MPI_Wait(&request, IGNORE);
    EQ(got, prev);
}

TEST(wildcards_take_messages_in_the_order_sent) {
    int values[200], got, *top, flag;
    MPI_Request requests[LEN(values)];
    MPI_Status status = {.MPI_ERROR = 77};
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &top, &flag);
    CHECK(flag && *top >= 32767);
    FOR(i, LEN(values)) {
        values[i] = i;
        MPI_Isend_c(values + i, 1, MPI_INT, next, *top - i % 3, WORLD, requests + i);
    }
    FOR(i, LEN(values)) {
        MPI_Recv_c(&got, 1, MPI_INT, i & 1 ? MPI_ANY_SOURCE : prev, MPI_ANY_TAG, WORLD, &status);
        CHECK(got == i && status.MPI_SOURCE == prev && status.MPI_TAG == *top - i % 3);
    }
    EQ(status.MPI_ERROR, 77);
    MPI_Waitall(LEN(values), requests, MPI_STATUSES_IGNORE);
}

static void is_from_nobody(MPI_Status *status) {
    EQ(status->MPI_SOURCE, MPI_PROC_NULL);
    EQ(status->MPI_TAG, MPI_ANY_TAG);
    EQ(count_of(status, MPI_INT), 0);
    memset(status, 1, sizeof *status);
}

TEST(the_null_process_completes_at_once) {
    MPI_Status status;
    MPI_Request request;
    MPI_Message message;
    int data = 5, flag;
    MPI_Ssend(&data, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD);
    MPI_Isend(&data, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    CHECK(request != MPI_REQUEST_NULL);
    MPI_Wait(&request, IGNORE);
    MPI_Recv(&data, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &status);
    is_from_nobody(&status);
    MPI_Irecv(&data, 1, MPI_INT, MPI_PROC_NULL, 0, WORLD, &request);
    MPI_Wait(&request, &status);
    is_from_nobody(&status);
    MPI_Iprobe(MPI_PROC_NULL, 0, WORLD, &flag, &status);
    CHECK(flag);
    is_from_nobody(&status);
    MPI_Mprobe(MPI_PROC_NULL, 0, WORLD, &message, &status);
    CHECK(message == MPI_MESSAGE_NO_PROC);
    is_from_nobody(&status);
    MPI_Mrecv(&data, 1, MPI_INT, &message, &status);
    CHECK(message == MPI_MESSAGE_NULL && data == 5);
    is_from_nobody(&status);
    MPI_Sendrecv(&rank, 1, MPI_INT, next ? next : MPI_PROC_NULL, 0, &data, 1, MPI_INT,
                 rank ? prev : MPI_PROC_NULL, 0, WORLD, &status);
    EQ(data, rank ? prev : 5);
    if (rank == 0) is_from_nobody(&status);
}

TEST(a_ring_of_exchanges_cannot_deadlock) {
    FOR(c, LEN(counts)) FOR(form, 4) {
        int n = counts[c], *out = pattern(rank, n), *in = pattern(form & 1 ? rank : -1, n);
        MPI_Request request;
        MPI_Status status;
        if (form == 0) MPI_Sendrecv(out, n, MPI_INT, next, 1, in, n, MPI_INT, prev, 1, WORLD, &status);
        if (form == 1) MPI_Sendrecv_replace(in, n, MPI_INT, next, 1, prev, 1, WORLD, &status);
        if (form == 2) MPI_Isendrecv(out, n, MPI_INT, next, 1, in, n, MPI_INT, prev, 1, WORLD, &request);
        if (form == 3) MPI_Isendrecv_replace(in, n, MPI_INT, next, 1, prev, 1, WORLD, &request);
        if (form == 2) MPI_Wait(&request, IGNORE);
        if (form == 3) MPI_Waitany(1, &request, &(int){0}, IGNORE);
        CHECK(is_pattern(in, prev, n));
        CHECK(form > 1 || (status.MPI_SOURCE == prev && count_of(&status, MPI_INT) == n));
        free(out), free(in);
    }
}

TEST(a_matched_probe_keeps_its_message_from_other_receives) {
    int n = 70000, *out = pattern(rank, n), *in = pattern(-1, n), flag;
    MPI_Request sends[3], receive;
    MPI_Message first, second;
    MPI_Status status;
    MPI_Count count;
    MPI_Improbe(MPI_ANY_SOURCE, 9, WORLD, &flag, &first, &status);
    CHECK(!flag);
    FOR(i, 3) MPI_Isend(out, n >> 8 * i, MPI_INT, next, 4, WORLD, sends + i);
    MPI_Probe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
    CHECK(status.MPI_SOURCE == prev && status.MPI_TAG == 4 && count_of(&status, MPI_INT) == n);
    MPI_Mprobe(prev, 4, WORLD, &first, IGNORE);
    do MPI_Improbe(prev, 4, WORLD, &flag, &second, &status);
    while (!flag);
    EQ(count_of(&status, MPI_INT), n >> 8);
    EQ(count_of(&status, MPI_DOUBLE), MPI_UNDEFINED);
    MPI_Recv(in, n, MPI_INT, prev, 4, WORLD, &status);
    EQ(count_of(&status, MPI_INT), 1);
    MPI_Iprobe(prev, 4, WORLD, &flag, IGNORE);
    CHECK(!flag);
    MPI_Imrecv(in, n, MPI_INT, &second, &receive);
    MPI_Wait(&receive, IGNORE);
    CHECK(second == MPI_MESSAGE_NULL && is_pattern(in, prev, n >> 8) && in[n >> 8] < 0);
    MPI_Mrecv_c(in, n, MPI_INT, &first, &status);
    MPI_Get_count_c(&status, MPI_INT, &count);
    CHECK(count == n && is_pattern(in, prev, n));
    MPI_Waitall(3, sends, MPI_STATUSES_IGNORE);
    free(out), free(in);
}

TEST(a_status_can_be_set) {
    MPI_Status status = {0};
    MPI_Status_set_source(&status, 3);
    MPI_Status_set_tag(&status, 4);
    MPI_Status_set_error(&status, MPI_ERR_OTHER);
    SHOW("status %d %d %d", status.MPI_SOURCE, status.MPI_TAG, status.MPI_ERROR);
}
