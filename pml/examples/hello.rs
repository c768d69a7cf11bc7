//! Each rank greets the next. Run it alone, or as `tagwire run -n 4 hello`.

use pml::{Any, Rank, Tag, Worker};

fn main() -> pml::Result<()> {
    let worker = Worker::join()?;
    let me = worker.rank();
    let next = Rank((me.0 + 1) % worker.size());
    let send = worker.isend((next, Tag(0)), format!("hello from {me}"));
    let (_, greeting) = worker.recv_vec((Any, Tag(0)))?;
    send.wait()?;
    println!("{me} got {:?}", String::from_utf8_lossy(&greeting));
    worker.close()
}
