/* The collective workloads. On every step each rank writes its input and reads its result.
 *
 * cli/src/perf/collectives.rs is the same for Tagwire's Rust interface. */

#pragma once

#include <wchar.h>

#include "comm.h"
#include "data.h"

enum collective { BARRIER, ALLREDUCE, REDUCE, BCAST, ALLGATHER, ALLTOALL, COLLECTIVES };
static const char *const collective_names[] = {"barrier", "allreduce", "reduce",
                                               "bcast",   "allgather", "alltoall"};

static uint32_t bits(float value) {
    uint32_t word;
    return memcpy(&word, &value, sizeof word), word;
}

/* Reads every cache line, and fails unless each starts with `value`. */
static void verify_floats(const float *floats, size_t count, float value) {
    uint32_t wrong = 0;
    for (size_t at = 0; at < count; at += LINE / sizeof(float)) wrong |= bits(floats[at]) ^ bits(value);
    require(!wrong, WRONG);
}

/* Rank `r` contributes `stamp + r` everywhere, so that the sum is exact in any order. */
static void sum(enum collective kind, float *out, float *in, size_t count, uint8_t stamp) {
    wmemset((wchar_t *)out, (wchar_t)bits((float)(stamp + rank)), count);
    if (kind == ALLREDUCE) MPI_Allreduce(out, in, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else MPI_Reduce(out, in, (int)count, MPI_FLOAT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (kind == ALLREDUCE || rank == 0)
        verify_floats(in, count, (float)(ranks * stamp + ranks * (ranks - 1) / 2));
}

static void step(enum collective kind, uint8_t *out, uint8_t *in, size_t len, uint8_t stamp) {
    int count = (int)len;
    switch (kind) {
    case BCAST:
        if (rank == 0) memset(in, stamp, len);
        MPI_Bcast(in, count, MPI_BYTE, 0, MPI_COMM_WORLD);
        if (rank != 0) verify_lines(in, len, stamp);
        break;
    case ALLGATHER:
        memset(out, stamp + rank, len);
        MPI_Allgather(out, count, MPI_BYTE, in, count, MPI_BYTE, MPI_COMM_WORLD);
        for (int from = 0; from < ranks; from++) verify_lines(in + from * len, len, (uint8_t)(stamp + from));
        break;
    case ALLTOALL:
        for (int to = 0; to < ranks; to++) memset(out + to * len, stamp + rank * ranks + to, len);
        MPI_Alltoall(out, count, MPI_BYTE, in, count, MPI_BYTE, MPI_COMM_WORLD);
        for (int from = 0; from < ranks; from++)
            verify_lines(in + from * len, len, (uint8_t)(stamp + from * ranks + rank));
        break;
    case BARRIER: MPI_Barrier(MPI_COMM_WORLD); break;
    default: sum(kind, (float *)out, (float *)in, len / sizeof(float), stamp);
    }
}

/* `len` is the bytes in the vector, or in each block. */
static double collective(enum collective kind, struct buffer *outgoing, struct buffer *incoming,
                         size_t len, long steps) {
    uint8_t *out = reserve(outgoing, kind == ALLTOALL ? ranks * len : len);
    uint8_t *in = reserve(incoming, kind == ALLTOALL || kind == ALLGATHER ? ranks * len : len);
    double began = start();
    for (long number = 0; number < steps; number++) step(kind, out, in, len, (uint8_t)(run + number));
    /* Rank 0 may be done with its part long before the others. */
    meet();
    return now() - began;
}
