/* Virtual topologies, and the collectives among neighbours. */
#include "../check.h"
#include "forms.h"

static int kind_of(MPI_Comm comm) {
    int kind;
    MPI_Topo_test(comm, &kind);
    return kind;
}

TEST(dimensions_are_balanced) {
    static const int sizes[] = {1, 6, 7, 16, 24, 72, 360, 1000, 4096, 5040, 27720, 1 << 30};
    FOR(i, LEN(sizes)) {
        int two[2] = {0}, three[3] = {0}, four[4] = {0, 1};
        MPI_Dims_create(sizes[i], 2, two), MPI_Dims_create(sizes[i], 3, three);
        MPI_Dims_create(sizes[i], 4, four);
        SHOW("%d: %dx%d, %dx%dx%d", sizes[i], two[0], two[1], three[0], three[1], three[2]);
        CHECK(four[0] == three[0] && four[1] == 1 && four[2] == three[1] && four[3] == three[2]);
    }
    handle_errors(MPI_ERRORS_RETURN);
    FAILS(MPI_Dims_create(7, 2, (int[]){2, 0}), MPI_ERR_DIMS);
    FAILS(MPI_Dims_create(6, 2, (int[]){-1, 0}), MPI_ERR_DIMS);
}

TEST(a_cartesian_grid_maps_ranks_to_coordinates) {
    int dims[2] = {0}, periods[2] = {1, 0}, got_dims[2], got_periods[2], at[2], got, from, to;
    MPI_Comm grid, copy, row;
    MPI_Dims_create(size, 2, dims);
    MPI_Cart_create(WORLD, 2, dims, periods, 0, &grid);
    MPI_Comm_dup(grid, &copy), MPI_Comm_free(&grid);
    EQ(kind_of(copy), MPI_CART), EQ(kind_of(WORLD), MPI_UNDEFINED);
    MPI_Cartdim_get(copy, &got), EQ(got, 2);
    MPI_Cart_get(copy, 2, got_dims, got_periods, at);
    CHECK(!memcmp(dims, got_dims, sizeof dims) && got_periods[0] && !got_periods[1]);
    CHECK(at[0] == rank / dims[1] && at[1] == rank % dims[1]);
    MPI_Cart_coords(copy, size - 1, 2, got_dims), EQ(got_dims[0], dims[0] - 1);
    MPI_Cart_rank(copy, (int[]){at[0] - 3 * dims[0], at[1]}, &got), EQ(got, rank);
    MPI_Cart_shift(copy, 0, 1, &from, &to);
    EQ(from, (rank + size - dims[1]) % size), EQ(to, (rank + dims[1]) % size);
    MPI_Cart_shift(copy, 1, -1, &from, &to);
    EQ(from, at[1] + 1 < dims[1] ? rank + 1 : MPI_PROC_NULL);
    EQ(to, at[1] ? rank - 1 : MPI_PROC_NULL);

    MPI_Cart_sub(copy, (int[]){1, 0}, &row);
    MPI_Cart_get(row, 1, got_dims, got_periods, &got);
    CHECK(got_dims[0] == dims[0] && got_periods[0] && got == at[0]);
    MPI_Allreduce(&at[1], &got, 1, MPI_INT, MPI_SUM, row), EQ(got, at[1] * dims[0]);
    MPI_Comm_free(&row);

    MPI_Cart_map(WORLD, 1, (int[]){1}, periods, &got), EQ(got, rank ? MPI_UNDEFINED : 0);
    MPI_Cart_create(WORLD, 0, NULL, NULL, 0, &row), EQ(row == MPI_COMM_NULL, rank > 0);
    if (rank == 0) MPI_Comm_free(&row);
    handle_errors(MPI_ERRORS_RETURN), MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN);
    FAILS(MPI_Cart_rank(copy, (int[]){0, dims[1]}, &got), MPI_ERR_ARG);
    FAILS(MPI_Cartdim_get(WORLD, &got), MPI_ERR_TOPOLOGY);
    FAILS(MPI_Cart_create(WORLD, 1, (int[]){size + 1}, periods, 0, &row), MPI_ERR_ARG);
    MPI_Comm_free(&copy);
}

/* Each block comes from rank `from[i]`, which sent it as block `as[i]`. */
static void exchange_with_neighbours(MPI_Comm comm, int count, const int *from, const int *as) {
    int out[4], in[4], ones[4] = {1, 1, 1, 1}, forth[4] = {0, 1, 2, 3}, back[4] = {3, 2, 1, 0};
    MPI_Aint forth_bytes[4], back_bytes[4];
    MPI_Datatype ints[4];
    FOR(i, 4) {
        out[i] = 10 * rank + i, ints[i] = MPI_INT;
        forth_bytes[i] = forth[i] * sizeof(int), back_bytes[i] = back[i] * sizeof(int);
    }
#define GOT(places, is_gathered)                                                                   \
    FOR(i, count) EQ(in[places[i]], from[i] < 0 ? -1 : 10 * from[i] + (is_gathered ? 0 : as[i]));  \
    memset(in, -1, sizeof in)
    memset(in, -1, sizeof in);
    FOR(form, FORMS) {
        COLLECTIVE(Neighbor_allgather, Ineighbor_allgather, out, 1, MPI_INT, in, 1, MPI_INT, comm);
        GOT(forth, 1);
        COLLECTIVE(Neighbor_allgatherv, Ineighbor_allgatherv, out, 1, MPI_INT, in, ones, back,
                   MPI_INT, comm);
        GOT(back, 1);
        COLLECTIVE(Neighbor_alltoall, Ineighbor_alltoall, out, 1, MPI_INT, in, 1, MPI_INT, comm);
        GOT(forth, 0);
        COLLECTIVE(Neighbor_alltoallv, Ineighbor_alltoallv, out, ones, forth, MPI_INT, in, ones,
                   back, MPI_INT, comm);
        GOT(back, 0);
        COLLECTIVE(Neighbor_alltoallw, Ineighbor_alltoallw, out, ones, forth_bytes, ints, in,
                   ones, back_bytes, ints, comm);
        GOT(back, 0);
    }
    MPI_Comm_free(&comm);
}

/* In the periodic dimension a rank is its own neighbour on both sides, or has the same one. */
TEST(a_grids_neighbours_may_be_missing_or_the_same) {
    int dims[2] = {size % 2 ? size : size / 2, 2 - size % 2}, from[4];
    MPI_Comm grid;
    MPI_Cart_create(WORLD, 2, dims, (int[]){0, 1}, 0, &grid);
    FOR(i, 2) MPI_Cart_shift(grid, i, 1, &from[2 * i], &from[2 * i + 1]);
    exchange_with_neighbours(grid, 4, from, (int[]){1, 0, 3, 2});
}

TEST(a_graph_is_known_to_every_rank) {
    int index[MOST], edges[MOST], got_index[MOST], got_edges[MOST], nodes, count, partner;
    MPI_Comm graph;
    FOR(i, size) index[i] = i + 1, edges[i] = size - 1 - i;
    MPI_Graph_create(WORLD, size, index, edges, 0, &graph);
    EQ(kind_of(graph), MPI_GRAPH);
    MPI_Graphdims_get(graph, &nodes, &count), CHECK(nodes == size && count == size);
    MPI_Graph_get(graph, MOST, MOST, got_index, got_edges);
    FOR(i, size) CHECK(got_index[i] == index[i] && got_edges[i] == edges[i]);
    MPI_Graph_neighbors_count(graph, rank, &count), EQ(count, 1);
    MPI_Graph_neighbors(graph, rank, 1, &partner), EQ(partner, size - 1 - rank);
    MPI_Graph_map(WORLD, 1, index, (int[]){0}, &count), EQ(count, rank ? MPI_UNDEFINED : 0);
    exchange_with_neighbours(graph, 1, &partner, (int[]){0});
}

/* Checks that each rank has one edge in, from the one before, and one out, to the next. */
static void is_ring(MPI_Comm ring, int is_weighted) {
    int in, out, flag, from, to, weights[2] = {-1, -1};
    EQ(kind_of(ring), MPI_DIST_GRAPH);
    MPI_Dist_graph_neighbors_count(ring, &in, &out, &flag);
    CHECK(in == 1 && out == 1 && flag == is_weighted);
    MPI_Dist_graph_neighbors(ring, 1, &from, &weights[0], 1, &to, &weights[1]);
    CHECK(from == prev && to == next);
    if (is_weighted) CHECK(weights[0] == 7 + prev && weights[1] == 7 + rank);
    exchange_with_neighbours(ring, 1, &prev, (int[]){0});
}

TEST(a_distributed_graph_is_given_by_its_ends_or_by_any_rank) {
    int sources[MOST], degrees[MOST], dests[MOST], weights[MOST];
    MPI_Comm ring;
    MPI_Dist_graph_create_adjacent(WORLD, 1, &prev, MPI_UNWEIGHTED, 1, &next, MPI_UNWEIGHTED,
                                   MPI_INFO_NULL, 0, &ring);
    is_ring(ring, 0);
    FOR(i, size) sources[i] = i, degrees[i] = 1, dests[i] = (i + 1) % size, weights[i] = 7 + i;
    MPI_Dist_graph_create(WORLD, rank ? 0 : size, sources, degrees, dests,
                          rank ? MPI_WEIGHTS_EMPTY : weights, MPI_INFO_NULL, 0, &ring);
    is_ring(ring, 1);
}
