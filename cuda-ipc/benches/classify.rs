//! What an untyped host buffer costs a program that does not use CUDA, on this machine's driver
//! or lack of one.

use std::hint::black_box;
use std::sync::Arc;

use btl::Classifier;
use criterion::Criterion;
use cuda_ipc::{Config, Cuda};

fn main() {
    let mut criterion = Criterion::default().configure_from_args();
    let cuda = Cuda::new(Config::default()).expect("the default settings");
    let (classifier, buffer) = (Classifier::new(Some(Arc::new(cuda))), [0_u8; 8]);
    let driver =
        if cuda_ipc::driver_version().is_ok() { "driver not initialised" } else { "no driver" };
    criterion.bench_function(&format!("classify/{driver}"), |bencher| {
        bencher.iter(|| black_box(&classifier).is_foreign(black_box(buffer.as_ptr())));
    });
    criterion.final_summary();
}
