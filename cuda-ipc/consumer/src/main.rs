//! Sends a cudarc buffer to itself, with whichever cudarc the features have picked.

use cudarc::driver::CudaContext;
use pml::{Tag, Worker};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let (worker, stream) = (Worker::join()?, CudaContext::new(0)?.default_stream());
    let sent = stream.clone_htod(&[1.5_f32; 1000])?;
    let mut received = pml::cudarc_0_19::alloc_zeros::<f32>(&stream, 1000)?;
    let me = (worker.rank(), Tag(0));
    worker.send_recv(me, &sent, me, &mut received)?;
    assert_eq!(stream.clone_dtoh(&received)?, [1.5; 1000]);
    Ok(worker.close()?)
}
