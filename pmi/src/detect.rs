//! Working out from the environment how this process was launched.

use std::os::fd::OwnedFd;
use std::str::FromStr;

use crate::ancestors::Ancestor;
use crate::descriptor::inherited_socket;
use crate::manager::Position;
use crate::nesting::{self, Offer};
use crate::{Error, Result};

/// Looks up an environment variable.
pub(crate) type Variables<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Debug)]
pub(crate) enum Launch {
    Alone,
    /// PMI-1 on an inherited socket.
    Socket {
        socket: OwnedFd,
        position: Position,
    },
    /// PMI-1 on a TCP port.
    Port {
        address: String,
        id: u32,
    },
    Pmix,
}

/// Variables that count the tasks of a launch, and what to do if there is no manager with them.
///
/// `SLURM_NTASKS` is not one: a batch script has it too, and may well run a program alone.
const TASK_COUNTS: [(&str, &str); 3] = [
    ("SLURM_STEP_NUM_TASKS", "start it with `srun --mpi=pmix` or `srun --mpi=pmi2`"),
    ("OMPI_COMM_WORLD_SIZE", "let the launcher's PMIX_* variables through to the program"),
    ("PMI_SIZE", "let the launcher's PMI_FD variable and descriptor through to the program"),
];

pub(crate) fn launch(
    variables: Variables<'_>,
    ancestors: impl Iterator<Item = Ancestor>,
) -> Result<Launch> {
    let set = |name: &str| variables(name).filter(|value| !value.is_empty());
    let offers = nesting::innermost(&set, ancestors);
    for &offer in &offers {
        return match offer {
            Offer::Socket => match inherited_socket(number(&set, "PMI_FD")?) {
                Ok(socket) => Ok(Launch::Socket { socket, position: position(&set)? }),
                // The variable has outlived its descriptor, so it is the outer launcher's.
                Err(Error::Environment { .. }) if offers.len() > 1 => continue,
                Err(error) => Err(error),
            },
            Offer::Port => {
                let address = set("PMI_PORT").unwrap_or_default();
                Ok(Launch::Port { address, id: number(&set, "PMI_ID")? })
            }
            Offer::Pmix => Ok(Launch::Pmix),
        };
    }
    for (variable, advice) in TASK_COUNTS {
        if let Ok(tasks @ 2..) = number(&set, variable) {
            return Err(Error::NoManager { variable, tasks, advice });
        }
    }
    Ok(Launch::Alone)
}

fn position(variables: Variables<'_>) -> Result<Position> {
    let (rank, size) = (number(variables, "PMI_RANK")?, number(variables, "PMI_SIZE")?);
    Position::new(rank, size).ok_or_else(|| Error::Environment {
        variable: "PMI_RANK",
        problem: format!("is {rank}, which is not below PMI_SIZE={size}"),
    })
}

fn number<T: FromStr>(variables: Variables<'_>, variable: &'static str) -> Result<T> {
    let unusable = |problem| Error::Environment { variable, problem };
    let text = variables(variable).ok_or_else(|| unusable("is not set".to_owned()))?;
    text.parse().map_err(|_| unusable(format!("is {text:?}, which is not a usable number")))
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsRawFd, RawFd};
    use std::os::unix::net::UnixStream;

    use rustix::io::{FdFlags, fcntl_setfd};

    use super::*;

    fn launch_with(settings: &str) -> Result<Launch> {
        launch_below(settings, &[])
    }

    /// `ancestors` are the programs above this one, nearest first, each with its own variables.
    fn launch_below(settings: &str, ancestors: &[(&str, &str)]) -> Result<Launch> {
        let variables = |name: &str| {
            let mut pairs = settings.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|(key, _)| *key == name).map(|(_, value)| value.to_owned())
        };
        let ancestor = |&(name, settings): &(&str, &str)| {
            let environment = settings.split(' ').map(str::to_owned).collect();
            Ancestor { pid: 0, name: name.to_owned(), environment }
        };
        launch(&variables, ancestors.iter().map(ancestor))
    }

    fn inheritable_socket() -> UnixStream {
        let (socket, _) = UnixStream::pair().unwrap();
        fcntl_setfd(&socket, FdFlags::empty()).unwrap();
        socket
    }

    #[test]
    fn several_tasks_without_a_manager_are_refused_with_advice() {
        let error = launch_with("SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4").unwrap_err().to_string();
        assert!(error.contains("one of 4 tasks") && error.contains("srun --mpi=pmi2"), "{error}");
        for settings in ["OMPI_COMM_WORLD_SIZE=2", "PMI_SIZE=2 PMI_RANK=0 PMI_FD="] {
            assert!(matches!(launch_with(settings), Err(Error::NoManager { tasks: 2, .. })));
        }
    }

    #[test]
    fn a_batch_script_or_a_step_of_one_task_is_alone() {
        for settings in ["", "SLURM_NTASKS=4", "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=1"] {
            assert!(matches!(launch_with(settings), Ok(Launch::Alone)), "{settings}");
        }
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let socket = inheritable_socket();
        let both =
            format!("PMIX_NAMESPACE=job PMI_RANK=1 PMI_SIZE=2 PMI_FD={}", socket.as_raw_fd());
        assert!(matches!(launch_with(&both), Ok(Launch::Socket { .. })));
        // The socket is close-on-exec now, so it no longer passes for an inherited one.
        assert!(matches!(launch_with(&both), Ok(Launch::Pmix)));
    }

    #[test]
    fn a_port_wins_over_pmix_only_if_its_launcher_is_the_inner_one() {
        let (port, pmix) = ("PMI_PORT=host:1 PMI_ID=0", "PMIX_NAMESPACE=job");
        let both = &*format!("{port} {pmix}");
        for (ancestors, port_wins) in [
            (&[("sh", both), ("prterun", port), ("hydra_pmi_proxy", "")][..], false),
            (&[("sh", both), ("hydra_pmi_proxy", pmix), ("prterun", "")], true),
            // A daemon on another host was not started with either launcher's variables.
            (&[("sh", both), ("slurmstepd", "")], false),
            (&[("sh", both), ("hydra_pmi_proxy", "")], true),
            (&[], false),
        ] {
            let launch = launch_below(both, ancestors).unwrap();
            assert_eq!(matches!(launch, Launch::Port { .. }), port_wins, "{ancestors:?}");
        }
    }

    #[test]
    fn an_outer_launchers_socket_loses_although_it_is_still_open() {
        let socket = inheritable_socket();
        let outer = format!("PMI_RANK=0 PMI_SIZE=1 PMI_FD={}", socket.as_raw_fd());
        let launch = launch_below(&format!("{outer} PMI_PORT=host:1 PMI_ID=0"), &[("", &outer)]);
        assert!(matches!(launch, Ok(Launch::Port { .. })));
    }

    #[test]
    fn a_rank_that_has_lost_the_inner_launchers_socket_does_not_join_the_outer_job() {
        let outer = "PMIX_NAMESPACE=job";
        let launch = launch_below(&format!("{outer} PMI_FD=-1"), &[("hydra_pmi_proxy", outer)]);
        assert!(launch.unwrap_err().to_string().contains("no such socket was inherited"));
    }

    #[test]
    fn a_descriptor_that_is_not_an_inherited_socket_is_left_alone() {
        let (own_socket, _) = UnixStream::pair().unwrap();
        let (pipe, _) = rustix::pipe::pipe().unwrap();
        for fd in [own_socket.as_raw_fd(), pipe.as_raw_fd(), -1, RawFd::MAX] {
            let error = launch_with(&format!("PMI_RANK=0 PMI_SIZE=2 PMI_FD={fd}")).unwrap_err();
            assert!(error.to_string().contains("no such socket was inherited"), "{error}");
        }
    }

    #[test]
    fn a_bad_variable_is_named() {
        for (settings, expected) in [
            ("PMI_RANK=2 PMI_SIZE=2", "PMI_RANK is 2, which is not below PMI_SIZE=2"),
            ("PMI_RANK=-1 PMI_SIZE=2", "PMI_RANK is \"-1\""),
            ("PMI_RANK=0", "PMI_SIZE is not set"),
        ] {
            let socket = inheritable_socket();
            let error = launch_with(&format!("{settings} PMI_FD={}", socket.as_raw_fd()));
            assert!(error.unwrap_err().to_string().contains(expected), "{settings}");
        }
    }
}
