//! Every rank publishes 4 KiB, and the odd ones a flag. Each then checks the next rank's.
//!
//! ```text
//! tagwire run -n 4 ring [--timeout SECONDS] [--abort STATUS]
//! ```
//!
//! With `--abort`, the last rank ends the job while the others wait for it.

use std::error::Error;
use std::process::ExitCode;
use std::time::Duration;

fn main() -> ExitCode {
    ring().unwrap_or_else(|error| {
        eprintln!("ring: {error}");
        ExitCode::FAILURE
    })
}

fn ring() -> Result<ExitCode, Box<dyn Error>> {
    let mut config = pmi::Config::default();
    let mut abort = None::<u8>;
    let mut arguments = std::env::args().skip(1);
    while let Some(option) = arguments.next() {
        match (option.as_str(), arguments.next()) {
            ("--timeout", Some(seconds)) => config.timeout = Duration::from_secs(seconds.parse()?),
            ("--abort", Some(status)) => abort = Some(status.parse()?),
            _ => return Err("usage: ring [--timeout SECONDS] [--abort STATUS]".into()),
        }
    }

    let Some(mut job) = pmi::Client::from_env(&config)? else {
        println!("started alone");
        return Ok(ExitCode::SUCCESS);
    };
    let (rank, size) = (job.rank(), job.size());
    if let Some(status) = abort.filter(|_| rank == size - 1) {
        job.abort(status.into(), "asked to by --abort");
        return Ok(status.into());
    }

    job.put("card", &card(rank))?;
    if rank % 2 == 1 {
        job.put("odd", b"")?;
    }
    job.fence()?;

    let next = (rank + 1) % size;
    if job.get(next, "card")? != card(next) {
        return Err(format!("rank {next}'s card arrived damaged").into());
    }
    match (job.get(next, "odd"), next % 2) {
        (Ok(flag), 1) if flag.is_empty() => {}
        (Err(pmi::Error::NotFound { .. }), 0) => {}
        (wrong, _) => return Err(format!("rank {next}'s flag is {wrong:?}").into()),
    }
    let launcher = job.launcher_pid().map_or("unknown".to_owned(), |pid| pid.to_string());
    let protocol = job.protocol();
    if let Some(appnum) = job.appnum().filter(|&appnum| appnum > 0) {
        print!("in program {appnum}, ");
    }
    println!("rank {rank} of {size} checked rank {next} over {protocol}; launcher {launcher}");
    job.finalize()?;
    Ok(ExitCode::SUCCESS)
}

fn card(rank: u32) -> Vec<u8> {
    (0..1024u32).flat_map(|i| (i ^ rank << 10).wrapping_mul(0x9e37_79b9).to_le_bytes()).collect()
}
