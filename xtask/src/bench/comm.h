/* One rank's place among the others, and the signals that keep them in step.
 *
 * cli/src/perf/comm.rs is the same for Tagwire's Rust interface. */

#pragma once

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { DATA, SIGNAL, FIRST_DEEP };

/* `peer` is the next rank round the ring: in a job of two, the other. */
static int rank, ranks, peer;
/* Counts runs, so that no run's data can pass for another's. */
static uint64_t run;
/* Where non-blocking messages go: the world, or in `dup` a duplicate of it. */
static MPI_Comm channel;

static void require(int condition, const char *failure) {
    if (condition) return;
    fprintf(stderr, "rank %d: %s\n", rank, failure);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static int ahead(int distance) { return (rank + distance) % ranks; }
static int behind(int distance) { return (rank + ranks - distance) % ranks; }

static void send_bytes(const uint8_t *bytes, size_t len, int to, int tag) {
    MPI_Send(bytes, (int)len, MPI_BYTE, to, tag, MPI_COMM_WORLD);
}

static void recv_bytes(uint8_t *bytes, size_t len, int from, int tag) {
    MPI_Recv(bytes, (int)len, MPI_BYTE, from, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

static void isend_bytes(const uint8_t *bytes, size_t len, int to, MPI_Request *request) {
    MPI_Isend(bytes, (int)len, MPI_BYTE, to, DATA, channel, request);
}

static void irecv_bytes(uint8_t *bytes, size_t len, int from, int tag, MPI_Request *request) {
    MPI_Irecv(bytes, (int)len, MPI_BYTE, from, tag, channel, request);
}

/* One byte from rank `from` to the other of two. */
static void signal_from(int from) {
    uint8_t byte = 0;
    if (rank == from) send_bytes(&byte, 1, peer, SIGNAL);
    else recv_bytes(&byte, 1, peer, SIGNAL);
}

/* Passes a byte round the ring. When it is back at rank 0, every rank has been here. */
static void meet(void) {
    uint8_t byte = 0;
    if (rank == 0) send_bytes(&byte, 1, ahead(1), SIGNAL);
    recv_bytes(&byte, 1, behind(1), SIGNAL);
    if (rank != 0) send_bytes(&byte, 1, ahead(1), SIGNAL);
}

/* Reads the clock, which rank 0 does once all are ready. */
static double start(void) {
    meet();
    return now();
}

/* The seed of what `sender` sends to `receiver` in this run. */
static uint64_t seed(int sender, int receiver) {
    return (run * (uint64_t)ranks + (uint64_t)sender) * (uint64_t)ranks + (uint64_t)receiver;
}
