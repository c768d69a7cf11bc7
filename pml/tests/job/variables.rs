//! Performance variables, reports, dumps and tracing.

use std::io::{Read, Seek};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use btl::Class;
use pml::{Deadline, Rank, Tag, Worker};
use rustix::fs::{MemfdFlags, memfd_create};
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::stack::{Stack, on_every_stack, other};

/// What this process writes to standard error during `work`.
fn stderr_of(work: impl FnOnce()) -> String {
    let mut file = std::fs::File::from(memfd_create("stderr", MemfdFlags::CLOEXEC).unwrap());
    let saved = rustix::io::dup(std::io::stderr()).unwrap();
    rustix::stdio::dup2_stderr(&file).unwrap();
    work();
    rustix::stdio::dup2_stderr(saved).unwrap();
    let mut text = String::new();
    file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
    text
}

on_every_stack!(
    every_variable_has_one_value_for_each_device_in_a_stable_order,
    a_dump_shows_what_is_waiting
);

fn every_variable_has_one_value_for_each_device_in_a_stable_order(stack: Stack) {
    stack.run(2, |worker, _| {
        let (peer, fresh) = ((other(worker), Tag(0)), worker.snapshot()?);
        worker.barrier()?;
        let before = worker.snapshot()?;
        (0..3).try_for_each(|_| worker.send_recv(peer, "x", peer, &mut [0_u8]).map(drop))?;
        let (after, slots) = (worker.snapshot()?, fresh.devices.len());
        let during = after.since(&before);

        assert_eq!(after.devices, fresh.devices);
        let in_use = worker.components()?.into_iter().find(|it| it.enabled).unwrap();
        assert_eq!(in_use.family, stack.family);
        assert_eq!(after.devices[..2], ["pml", &in_use.name]);
        assert!(after.get("devices").unwrap().values.iter().copied().eq(0..slots as u64));
        for (variable, first) in after.variables.iter().zip(&fresh.variables) {
            assert_eq!((&variable.name, variable.values.len()), (&first.name, slots));
            assert!(variable.description.ends_with('.'), "{variable:?}");
        }
        assert_eq!(during.total("pml_eager_sends"), Some(3));
        assert_eq!(
            during.get("pml_connections").map(|it| (it.class, it.values[0])),
            Some((Class::State, 1))
        );
        let on_device = |it: &pml::Variable| {
            it.name.starts_with(stack.family) && it.values[1..].iter().any(|&n| n > 0)
        };
        assert!(after.variables.iter().any(on_device));

        let json: serde_json::Value = serde_json::from_str(&during.to_json()).unwrap();
        let sends = &json["variables"][1];
        assert_eq!((&json["rank"], &json["devices"][0]), (&worker.rank().0.into(), &"pml".into()));
        assert_eq!([&sends["name"], &sends["class"]], ["pml_eager_sends", "counter"]);
        assert_eq!(sends["values"][0], 3);
        worker.barrier()
    });
}

fn a_dump_shows_what_is_waiting(stack: Stack) {
    stack.run(2, |worker, _| {
        let _posted = worker.irecv((other(worker), Tag(41)), vec![0_u8; 17]);
        worker.send((other(worker), Tag(42)), "early")?;
        worker.probe((other(worker), Tag(42)), Deadline::Never)?;
        // SAFETY: this process has one worker, and it is not running.
        let printed = stderr_of(|| unsafe { pml::tagwire_dump() });
        for dump in [worker.dump()?, printed] {
            for part in ["Posted", "tag 41, 0 of 17 bytes", "tag 42, 5 bytes here", stack.family] {
                assert!(dump.contains(part), "no {part:?} in {dump}");
            }
        }
        worker.barrier()
    });
}

#[test]
fn reports_come_periodically_and_at_close() {
    let stack = Stack::new("sm").with("report", "on").with("report_interval", "10ms");
    stack.start(1, |worker, _| {
        let is_report =
            |line| serde_json::from_str::<serde_json::Value>(line).unwrap()["rank"] == 0;
        let wait = || _ = worker.probe((Rank(0), Tag(0)), Duration::from_millis(30));
        let periodic = (0..).map(|_| stderr_of(wait)).find(|text| !text.is_empty()).unwrap();
        assert!(periodic.lines().all(is_report));
        Ok(())
    });
    Stack::new("sm").with("report", "on").start(1, |worker, _| {
        worker.send((Rank(0), Tag(0)), "")?;
        let last = stderr_of(|| worker.close().unwrap());
        let report: serde_json::Value = serde_json::from_str(&last).unwrap();
        assert_eq!(report["variables"][1]["values"][0], 1);
        Ok(())
    });
}

/// Keeps the level and message of each event up to a level.
struct Recorder(Level, Arc<Mutex<Vec<(Level, String)>>>);

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            if field.name() == "message" {
                self.1.lock().unwrap().push((*event.metadata().level(), format!("{value:?}")));
            }
        });
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn tracing_has_one_level_for_layer_crossings_and_one_for_internals() {
    Stack::new("sm").run(2, |worker: &Worker, _| {
        let peer = (other(worker), Tag(0));
        for level in [Level::DEBUG, Level::TRACE] {
            let events = Arc::default();
            tracing::subscriber::with_default(Recorder(level, Arc::clone(&events)), || {
                worker.barrier()?;
                worker.send_recv(peer, &vec![0_u8; 1 << 20], peer, &mut vec![0_u8; 1 << 20])
            })?;
            let seen =
                |level, message: &str| events.lock().unwrap().contains(&(level, message.into()));
            assert!(
                ["send", "receive", "arrival"].iter().all(|message| seen(Level::DEBUG, message))
            );
            assert_eq!(seen(Level::TRACE, "control packet"), level == Level::TRACE);
        }
        Ok(())
    });
}
