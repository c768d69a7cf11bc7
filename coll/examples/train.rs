//! Data-parallel gradient descent: each rank has a share of the samples, and all hold the model.
//!
//! Run it on any number of ranks: `tagwire run -n 4 target/debug/examples/train`.

use coll::op::Sum;
use coll::pml::Worker;
use coll::{Group, InPlace};

const SAMPLES: usize = 2000;
const TRUTH: [f64; 4] = [3.0, -2.0, 0.5, 1.0];

fn dot(a: &[f64; 4], b: &[f64; 4]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The features of one sample, and its noisy label.
fn sample(number: usize) -> ([f64; 4], f64) {
    let features = [1.1, 2.3, 3.7, 5.9].map(|rate| (rate * number as f64).sin());
    (features, dot(&features, &TRUTH) + 0.1 * (7.7 * number as f64).cos())
}

/// Fits a linear model by least squares.
fn train(group: &mut Group<&Worker>) -> coll::Result<[f64; 4]> {
    let (rank, ranks) = (group.rank().0 as usize, group.size() as usize);
    let share = Vec::from_iter((rank..SAMPLES).step_by(ranks).map(sample));
    let mut weights = [0.0; 4];
    for _ in 0..200 {
        let mut gradient = [0.0; 4];
        for (features, label) in &share {
            let error = dot(features, &weights) - label;
            gradient.iter_mut().zip(features).for_each(|(sum, feature)| *sum += error * feature);
        }
        group.all_reduce(InPlace, &mut gradient, Sum)?;
        weights.iter_mut().zip(gradient).for_each(|(weight, sum)| *weight -= sum / SAMPLES as f64);
    }
    Ok(weights)
}

/// Trains on all ranks, and checks the weights against those that one rank gets alone.
fn train_and_compare(worker: &Worker) -> coll::Result<[f64; 4]> {
    let mut world = Group::world(worker)?;
    let together = train(&mut world)?;
    let alone = train(&mut world.split(worker.rank().0, 0)?)?;
    assert!(
        together.iter().zip(alone).all(|(a, b)| (a - b).abs() < 1e-12),
        "{together:?}, {alone:?}"
    );
    Ok(together)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let worker = Worker::join()?;
    let weights = train_and_compare(&worker)?;
    if worker.rank().0 == 0 {
        println!("{} ranks found the weights {weights:.6?}, as one does alone", worker.size());
    }
    Ok(worker.close()?)
}

#[test]
fn five_ranks_find_the_true_weights() {
    pml::testing::on_processes(5, |worker| {
        let weights = train_and_compare(worker).unwrap();
        assert!(weights.iter().zip(TRUTH).all(|(found, truth)| (found - truth).abs() < 0.01));
        Ok(())
    });
}
