//! A communicator's virtual topology, and the neighbours that follow from it.

use coll::{Grid, Neighbours};
use pml::Rank;

use crate::abi::c_int;

pub(crate) struct Topology {
    pub(crate) shape: Shape,
    /// Those that are not `MPI_PROC_NULL`.
    pub(crate) neighbours: Neighbours,
    pub(crate) sent: Slots,
    pub(crate) received: Slots,
}

pub(crate) enum Shape {
    Cartesian(Grid),
    Graph(Graph),
    /// The weights of the sources and of the destinations, if it has any.
    Distributed(Option<[Vec<c_int>; 2]>),
}

/// A graph that every rank knows whole, in the standard's form.
pub(crate) struct Graph {
    /// Where each node's edges end.
    pub(crate) index: Vec<c_int>,
    pub(crate) edges: Vec<c_int>,
}

impl Graph {
    pub(crate) fn neighbours(&self, node: usize) -> Option<&[c_int]> {
        let end = *self.index.get(node)?;
        let start = node.checked_sub(1).map_or(0, |before| self.index[before]);
        Some(&self.edges[start as usize..end as usize])
    }
}

/// How the blocks of a program's buffer belong to the neighbours.
pub(crate) struct Slots {
    /// The number of blocks, counting those for `MPI_PROC_NULL`.
    pub(crate) count: usize,
    /// Each neighbour's block.
    pub(crate) used: Box<[usize]>,
}

impl Slots {
    fn in_order(count: usize) -> Self {
        Self { count, used: (0..count).collect() }
    }
}

impl Topology {
    /// Along each axis, block 0 belongs to the rank before and block 1 to the one after. What is
    /// sent backward arrives from ahead, and that decides the order where the two are one rank.
    pub(crate) fn cartesian(grid: Grid, me: Rank) -> Self {
        let count = 2 * grid.axes().len();
        let side = |flip: usize| {
            let neighbour =
                |slot: usize| Some((slot, grid.shift(me, slot / 2, [-1, 1][slot % 2])?));
            let (used, ranks): (Vec<_>, Vec<_>) =
                (0..count).filter_map(|it| neighbour(it ^ flip)).unzip();
            (Slots { count, used: used.into() }, ranks)
        };
        let ((sent, destinations), (received, sources)) = (side(0), side(1));
        let neighbours = Neighbours::new(sources, destinations);
        Self { shape: Shape::Cartesian(grid), neighbours, sent, received }
    }

    /// `me` is a node of the graph.
    pub(crate) fn graph(graph: Graph, me: Rank) -> Self {
        let ranks = graph.neighbours(me.0 as usize).expect("the rank is a node").to_vec();
        Self::of_lists(Shape::Graph(graph), &ranks, &ranks)
    }

    pub(crate) fn of_lists(shape: Shape, sources: &[c_int], destinations: &[c_int]) -> Self {
        let ranks = |list: &[c_int]| Vec::from_iter(list.iter().map(|&rank| Rank(rank as u32)));
        Self {
            shape,
            neighbours: Neighbours::new(ranks(sources), ranks(destinations)),
            sent: Slots::in_order(destinations.len()),
            received: Slots::in_order(sources.len()),
        }
    }
}
