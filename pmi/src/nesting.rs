//! Which launcher started this process, when the variables of several have reached it.
//!
//! Launchers nest, and most pass the outer one's variables on. A launcher gives its own variable to
//! its children without having it itself, so the innermost launcher's is the first to go missing on
//! the way up through this process's ancestors.

use crate::ancestors::Ancestor;
use crate::descriptor::peer_pid;
use crate::detect::Variables;

/// A way to reach a manager that the environment offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Offer {
    Socket,
    Pmix,
    Port,
}

/// In the order of preference among offers that the ancestors do not tell apart. A socket goes
/// first because it can be checked: one that is really there did not come from another host.
const OFFERS: [(Offer, &str); 3] =
    [(Offer::Socket, "PMI_FD"), (Offer::Pmix, "PMIX_NAMESPACE"), (Offer::Port, "PMI_PORT")];

/// The offers that may be the innermost launcher's, the likeliest first.
pub(crate) fn innermost(
    variables: Variables<'_>,
    ancestors: impl Iterator<Item = Ancestor>,
) -> Vec<Offer> {
    let entry = |(offer, name)| Some((offer, format!("{name}={}", variables(name)?)));
    let offers: Vec<_> = OFFERS.into_iter().filter_map(entry).collect();
    if offers.len() > 1 {
        // An outer launcher may have used the same descriptor number, so the entry is no proof.
        let socket_maker = variables("PMI_FD").and_then(|fd| peer_pid(fd.parse().ok()?));
        for ancestor in ancestors {
            let began_here = |(offer, entry): &&(Offer, String)| {
                !ancestor.environment.contains(entry)
                    || (*offer == Offer::Socket && socket_maker == Some(ancestor.pid))
            };
            let mut found: Vec<_> = offers.iter().filter(began_here).map(|it| it.0).collect();
            // A daemon on another host has none of the variables. Only Hydra's offers a port.
            if ancestor.name == "hydra_pmi_proxy" && found.contains(&Offer::Port) {
                found.retain(|&offer| offer != Offer::Pmix);
            }
            if !found.is_empty() {
                return found;
            }
        }
    }
    offers.into_iter().map(|(offer, _)| offer).collect()
}
