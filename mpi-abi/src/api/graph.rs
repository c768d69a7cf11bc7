//! Graph and distributed graph topologies. Ranks keep their numbers, whatever `reorder` says.

use std::cell::Cell;

use coll::{Blocks, Group};
use pml::{Holder, Rank};

use crate::abi::*;
use crate::any_group::with_group;
use crate::comm::Comm;
use crate::creation::Creation;
use crate::error::{Result, ensure, error};
use crate::info::Info;
use crate::pointer::Ptr;
use crate::runtime;
use crate::topology::{Graph, Shape, Topology};

pub(crate) fn topo_test(comm: MPI_Comm, kind: Ptr<c_int>) -> Result<()> {
    kind.set(match runtime::comm(comm)?.topology.as_deref().map(|it| &it.shape) {
        Some(Shape::Cartesian(_)) => MPI_CART,
        Some(Shape::Graph(_)) => MPI_GRAPH,
        Some(Shape::Distributed(_)) => MPI_DIST_GRAPH,
        None => MPI_UNDEFINED,
    })
}

fn read(values: Ptr<c_int>, count: impl Into<i64>) -> Result<Vec<c_int>> {
    let count = count.into();
    ensure!(count >= 0, MPI_ERR_ARG, "a graph cannot have {count} nodes or edges");
    Ok(values.array(count)?.iter().map(Cell::get).collect())
}

fn read_ranks(comm: &Comm, ranks: Ptr<c_int>, count: impl Into<i64>) -> Result<Vec<c_int>> {
    let ranks = read(ranks, count)?;
    ranks.iter().try_for_each(|&rank| comm.check_rank(rank).map(drop)).map(|()| ranks)
}

fn read_graph(comm: &Comm, nodes: c_int, index: Ptr<c_int>, edges: Ptr<c_int>) -> Result<Graph> {
    let size = comm.check_intra().map(|()| comm.size() as c_int)?;
    ensure!(nodes <= size, MPI_ERR_ARG, "the graph is larger than the communicator of {size}");
    let index = read(index, nodes)?;
    ensure!(
        [0].iter().chain(&index).is_sorted(),
        MPI_ERR_ARG,
        "the index is negative or decreases"
    );
    let edges = read(edges, index.last().copied().unwrap_or(0))?;
    if let Some(&node) = edges.iter().find(|node| !(0..nodes).contains(node)) {
        return Err(error!(MPI_ERR_RANK, "there is no node {node} in a graph of {nodes}"));
    }
    Ok(Graph { index, edges })
}

fn graph_of(comm: &Comm) -> Result<&Graph> {
    match comm.topology.as_deref().map(|it| &it.shape) {
        Some(Shape::Graph(graph)) => Ok(graph),
        _ => Err(error!(MPI_ERR_TOPOLOGY, "the communicator has no graph topology")),
    }
}

fn neighbours_of(comm: &Comm, rank: c_int) -> Result<&[c_int]> {
    let found = graph_of(comm)?.neighbours(comm.check_rank(rank)?.0 as usize);
    Ok(found.expect("every rank is a node"))
}

pub(crate) fn graph_create(
    comm: MPI_Comm,
    nodes: c_int,
    index: Ptr<c_int>,
    edges: Ptr<c_int>,
    _reorder: c_int,
    new: Ptr<MPI_Comm>,
) -> Result<()> {
    let (creation, graph) =
        Creation::begin(comm, new, |comm| read_graph(comm, nodes, index, edges))?;
    let is_member = creation.parent.rank() < graph.index.len();
    creation.split_with_topology(is_member.then_some(0), |me| Topology::graph(graph, me))
}

pub(crate) fn graph_map(
    comm: MPI_Comm,
    nodes: c_int,
    index: Ptr<c_int>,
    edges: Ptr<c_int>,
    rank: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let nodes = read_graph(&comm, nodes, index, edges)?.index.len();
    rank.set(Count::or_undefined(Some(comm.rank()).filter(|&rank| rank < nodes)))
}

pub(crate) fn graphdims_get(comm: MPI_Comm, nodes: Ptr<c_int>, edges: Ptr<c_int>) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let graph = graph_of(&comm)?;
    nodes.set(graph.index.len() as c_int).and(edges.set(graph.edges.len() as c_int))
}

pub(crate) fn graph_get(
    comm: MPI_Comm,
    index_room: c_int,
    edge_room: c_int,
    index: Ptr<c_int>,
    edges: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let graph = graph_of(&comm)?;
    index.store(index_room, graph.index.iter().copied())?;
    edges.store(edge_room, graph.edges.iter().copied())
}

pub(crate) fn graph_neighbors_count(comm: MPI_Comm, rank: c_int, count: Ptr<c_int>) -> Result<()> {
    count.set(neighbours_of(&*runtime::comm(comm)?, rank)?.len() as c_int)
}

pub(crate) fn graph_neighbors(
    comm: MPI_Comm,
    rank: c_int,
    room: c_int,
    out: Ptr<c_int>,
) -> Result<()> {
    out.store(room, neighbours_of(&*runtime::comm(comm)?, rank)?.iter().copied())
}

/// `None` for `MPI_UNWEIGHTED`.
fn read_weights(weights: Ptr<c_int>, count: usize) -> Result<Option<Vec<c_int>>> {
    if weights.address() == MPI_UNWEIGHTED {
        return Ok(None);
    }
    let is_missing = count > 0 && weights.address() == MPI_WEIGHTS_EMPTY;
    ensure!(!is_missing, MPI_ERR_ARG, "MPI_WEIGHTS_EMPTY is only for a list with no edges");
    let weights = read(weights, count as i64)?;
    ensure!(weights.iter().all(|&weight| weight >= 0), MPI_ERR_ARG, "a weight is negative");
    Ok(Some(weights))
}

pub(crate) fn dist_graph_create_adjacent(
    comm: MPI_Comm,
    indegree: c_int,
    sources: Ptr<c_int>,
    source_weights: Ptr<c_int>,
    outdegree: c_int,
    dests: Ptr<c_int>,
    dest_weights: Ptr<c_int>,
    info: MPI_Info,
    _reorder: c_int,
    new: Ptr<MPI_Comm>,
) -> Result<()> {
    let (creation, topology) = Creation::begin(comm, new, |comm| {
        comm.check_intra().and(Info::hints(info))?;
        let (sources, dests) =
            (read_ranks(comm, sources, indegree)?, read_ranks(comm, dests, outdegree)?);
        let weights = match (
            read_weights(source_weights, sources.len())?,
            read_weights(dest_weights, dests.len())?,
        ) {
            (Some(incoming), Some(outgoing)) => Some([incoming, outgoing]),
            (None, None) => None,
            _ => return Err(error!(MPI_ERR_ARG, "only one of the two lists is MPI_UNWEIGHTED")),
        };
        Ok(Topology::of_lists(Shape::Distributed(weights), &sources, &dests))
    })?;
    creation.split_with_topology(Some(0), |_| topology)
}

/// One end of an edge: the rank that it is for, `INCOMING` or `OUTGOING`, the rank at the other
/// end, and the weight.
type End = [c_int; 4];
const INCOMING: c_int = 0;
const OUTGOING: c_int = 1;

/// Gives each rank the ends that any has for it, in the order of their senders.
fn deliver(group: &mut Group<impl Holder>, mut ends: Vec<End>) -> Result<Vec<End>> {
    ends.sort_by_key(|end| end[0]);
    let mut sent = vec![0_usize; group.size() as usize];
    ends.iter().for_each(|end| sent[end[0] as usize] += 1);
    let mut received = sent.clone();
    group.all_to_all(&sent, &mut received)?;
    let mut own = vec![End::default(); received.iter().sum()];
    group.all_to_all_varying(&ends, &Blocks::counts(sent), &mut own, &Blocks::counts(received))?;
    Ok(own)
}

pub(crate) fn dist_graph_create(
    comm: MPI_Comm,
    count: c_int,
    sources: Ptr<c_int>,
    degrees: Ptr<c_int>,
    dests: Ptr<c_int>,
    weights: Ptr<c_int>,
    info: MPI_Info,
    _reorder: c_int,
    new: Ptr<MPI_Comm>,
) -> Result<()> {
    let (creation, (ends, is_weighted)) = Creation::begin(comm, new, |comm| {
        comm.check_intra().and(Info::hints(info))?;
        let (sources, degrees) = (read_ranks(comm, sources, count)?, read(degrees, count)?);
        ensure!(degrees.iter().all(|&degree| degree >= 0), MPI_ERR_ARG, "a degree is negative");
        let dests = read_ranks(comm, dests, degrees.iter().map(|&it| i64::from(it)).sum::<i64>())?;
        let weights = read_weights(weights, dests.len())?;
        let sources = sources
            .into_iter()
            .zip(degrees)
            .flat_map(|(it, n)| std::iter::repeat_n(it, n as usize));
        let ends = sources.zip(dests).enumerate().flat_map(|(at, (from, to))| {
            let weight = weights.as_ref().map_or(0, |weights| weights[at]);
            [[from, OUTGOING, to, weight], [to, INCOMING, from, weight]]
        });
        Ok((Vec::from_iter(ends), weights.is_some()))
    })?;
    // The split comes first, since that is where a rank with bad arguments takes part.
    let mut group = creation.split(Some(0), 0)?.expect("it has a colour");
    let own = with_group!(&mut group, it => deliver(it, ends));
    creation.finish_with(Some(group), |graph| {
        let own = own?;
        let side = |direction| -> (Vec<_>, Vec<_>) {
            own.iter().filter(|end| end[1] == direction).map(|end| (end[2], end[3])).unzip()
        };
        let ((sources, incoming), (dests, outgoing)) = (side(INCOMING), side(OUTGOING));
        let shape = Shape::Distributed(is_weighted.then_some([incoming, outgoing]));
        graph.topology = Some(Topology::of_lists(shape, &sources, &dests).into());
        Ok(())
    })
}

/// The sources and the destinations, and their weights.
type Adjacency<'a> = ([&'a [Rank]; 2], Option<&'a [Vec<c_int>; 2]>);

fn adjacency_of(comm: &Comm) -> Result<Adjacency<'_>> {
    match comm.topology.as_deref() {
        Some(Topology { shape: Shape::Distributed(weights), neighbours, .. }) => {
            Ok(([neighbours.sources(), neighbours.destinations()], weights.as_ref()))
        }
        _ => Err(error!(MPI_ERR_TOPOLOGY, "the communicator has no distributed graph topology")),
    }
}

pub(crate) fn dist_graph_neighbors_count(
    comm: MPI_Comm,
    indegree: Ptr<c_int>,
    outdegree: Ptr<c_int>,
    is_weighted: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let ([sources, dests], weights) = adjacency_of(&comm)?;
    indegree.set(sources.len() as c_int).and(outdegree.set(dests.len() as c_int))?;
    is_weighted.set(weights.is_some().into())
}

pub(crate) fn dist_graph_neighbors(
    comm: MPI_Comm,
    source_room: c_int,
    sources: Ptr<c_int>,
    source_weights: Ptr<c_int>,
    dest_room: c_int,
    dests: Ptr<c_int>,
    dest_weights: Ptr<c_int>,
) -> Result<()> {
    let comm = runtime::comm(comm)?;
    let (ranks, weights) = adjacency_of(&comm)?;
    let sides = [(source_room, sources, source_weights), (dest_room, dests, dest_weights)];
    for (side, (room, out, weights_out)) in sides.into_iter().enumerate() {
        out.store(room, ranks[side].iter().map(|rank| rank.0 as c_int))?;
        let is_wanted = ![MPI_UNWEIGHTED, MPI_WEIGHTS_EMPTY].contains(&weights_out.address());
        if let Some(weights) = weights.filter(|_| is_wanted) {
            weights_out.store(room, weights[side].iter().copied())?;
        }
    }
    Ok(())
}
