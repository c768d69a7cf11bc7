/* The workloads' buffers, and the data that proves a message arrived whole.
 *
 * cli/src/perf/data.rs is the same in Rust. */

#pragma once

#include <string.h>
#include <sys/mman.h>

#include "comm.h"

enum { LINE = 64, FACE_BLOCK = 16, ALIGN = 4096 };
static const char WRONG[] = "received wrong data";

/* Word number `index` of the data made from `seed`. */
static uint64_t pattern(uint64_t seed, size_t index) {
    uint64_t word = ((seed << 32) + index + 1) * 0x9e3779b97f4a7c15u;
    return word ^ word >> 32 ^ word >> 56;
}

static void fill(uint8_t *bytes, size_t len, uint64_t seed) {
    for (size_t index = 0; index < len / 8; index++)
        memcpy(bytes + 8 * index, &(uint64_t){pattern(seed, index)}, 8);
    memcpy(bytes + len - len % 8, &(uint64_t){pattern(seed, len / 8)}, len % 8);
}

static void verify(const uint8_t *bytes, size_t len, uint64_t seed) {
    for (size_t index = 0; index < len / 8; index++)
        require(!memcmp(bytes + 8 * index, &(uint64_t){pattern(seed, index)}, 8), WRONG);
    require(!memcmp(bytes + len - len % 8, &(uint64_t){pattern(seed, len / 8)}, len % 8), WRONG);
}

/* Reads every cache line, and fails unless each starts with `stamp`. */
static void verify_lines(const uint8_t *bytes, size_t len, uint8_t stamp) {
    uint8_t wrong = 0;
    for (size_t at = 0; at < len; at += LINE) wrong |= bytes[at] ^ stamp;
    require(!wrong, WRONG);
}

/* Writes the blocks of a face, and leaves the gaps between them alone. */
static void stamp_face(uint8_t *bytes, size_t len, uint8_t stamp) {
    for (size_t at = 0; at < len; at += LINE) memset(bytes + at, stamp, FACE_BLOCK);
}

/* Heap memory that only grows, so that samples after the first take no page faults. */
struct buffer {
    void *bytes;
    size_t len;
};

static void *reserve(struct buffer *buffer, size_t len) {
    if (buffer->bytes && len <= buffer->len) return buffer->bytes;
    free(buffer->bytes);
    require(posix_memalign(&buffer->bytes, ALIGN, len + 1) == 0, "out of memory");
    buffer->len = len;
    return memset(buffer->bytes, 0, len);
}

/* Pages straight from the kernel, which no allocator can have used before. */
static uint8_t *map(size_t len) {
    void *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(bytes != MAP_FAILED, "cannot map a buffer");
    return bytes;
}
