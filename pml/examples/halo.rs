//! Heat flow on a square plate by Jacobi iteration, with the columns divided between the ranks.
//!
//! `tagwire run -n 4 halo` prints the same answer, to the last bit, as `halo` alone.

use pml::{Rank, Result, Stride, Strided, Tag, Worker};

const SIDE: usize = 96;
const STEPS: usize = 300;
const HALO: Tag = Tag(0);
const GATHER: Tag = Tag(1);

/// The plate's columns that belong to `rank`.
fn columns(rank: u32, size: u32) -> std::ops::Range<usize> {
    let edge = |rank: u32| SIDE * rank as usize / size as usize;
    edge(rank)..edge(rank + 1)
}

/// Rank 0 gets the whole plate, row by row; the others get nothing.
fn solve(worker: &Worker) -> Result<Vec<f64>> {
    let (me, size) = (worker.rank().0, worker.size());
    let own = columns(me, size).len();
    // This rank's columns, in a frame one cell wide. The top edge is hot.
    let width = own + 2;
    let mut plate = vec![0.0; (SIDE + 2) * width];
    plate[..width].fill(100.0);
    let mut next = plate.clone();
    let column = |at| Stride { start: width + at, block: 1, step: width, count: SIDE };

    // Each neighbour, the column that it needs, and the column that it provides.
    let left = me.checked_sub(1).map(|rank| (Rank(rank), 1, 0));
    let right = (me + 1 < size).then_some((Rank(me + 1), own, own + 1));
    let neighbours: Vec<_> = left.into_iter().chain(right).collect();
    let mut halos = vec![[0.0; SIDE]; neighbours.len()];

    for _ in 0..STEPS {
        let edges = neighbours.iter().map(|&(_, edge, _)| Strided::new(&plate[..], column(edge)));
        let edges = edges.collect::<Result<Vec<_>>>()?;
        worker.scope(|scope| {
            for ((&(rank, ..), edge), halo) in neighbours.iter().zip(&edges).zip(&mut halos) {
                scope.irecv((rank, HALO), halo);
                scope.isend((rank, HALO), edge);
            }
            Ok(())
        })?;
        for (&(.., at), halo) in neighbours.iter().zip(&halos) {
            plate[width + at..]
                .iter_mut()
                .step_by(width)
                .zip(halo)
                .for_each(|(cell, &new)| *cell = new);
        }
        for at in (1..=SIDE).flat_map(|row| row * width + 1..=row * width + own) {
            next[at] =
                (plate[at - 1] + plate[at + 1] + plate[at - width] + plate[at + width]) / 4.0;
        }
        std::mem::swap(&mut plate, &mut next);
    }

    let inside = Stride { start: width + 1, block: own, step: width, count: SIDE };
    let inside = Strided::new(&plate[..], inside)?;
    // Rank 0 sends to itself too, so its send must not block before it has got to the receive.
    worker.scope(|scope| {
        scope.isend((Rank(0), GATHER), &inside);
        if me == 0 { gather(worker) } else { Ok(Vec::new()) }
    })
}

/// Receives every rank's columns into one plate.
fn gather(worker: &Worker) -> Result<Vec<f64>> {
    let size = worker.size();
    let mut whole = vec![0.0; SIDE * SIDE];
    for rank in 0..size {
        let theirs = columns(rank, size);
        let place = Stride { start: theirs.start, block: theirs.len(), step: SIDE, count: SIDE };
        worker.recv((Rank(rank), GATHER), &mut Strided::new(&mut whole[..], place)?)?;
    }
    Ok(whole)
}

fn main() -> Result<()> {
    let worker = Worker::join()?;
    if worker.size() as usize > SIDE {
        worker.abort(2, &format!("the plate has only {SIDE} columns to share out"));
    }
    let plate = solve(&worker)?;
    if worker.rank() == Rank(0) {
        let mean = plate.iter().sum::<f64>() / plate.len() as f64;
        println!("mean temperature after {STEPS} steps: {mean}");
    }
    worker.close()
}

#[test]
fn five_processes_get_the_result_of_one() {
    pml::testing::on_processes(5, |worker| {
        let together = solve(worker)?;
        if worker.rank() == Rank(0) {
            assert!(together[SIDE * 10 + SIDE / 2] > 1.0, "the heat has spread");
            assert!(together == solve(&Worker::join()?)?);
        }
        Ok(())
    });
}
