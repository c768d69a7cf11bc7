//! A whole job on threads with little stack.

use pml::{Builder, Rank, Tag};
use testkit::{assert_pattern, on_small_stack, pattern};

use crate::support::as_ranks;

#[test]
fn a_rank_joins_talks_over_udp_and_leaves_on_32_kibibytes() {
    let rank = || {
        let builder = Builder::default().set("btl", "usnic")?.set("if_include", "lo")?;
        let worker = on_small_stack(|| builder.join())?;
        on_small_stack(move || {
            let peer = (Rank(1 - worker.rank().0), Tag(0));
            for len in [8, 1 << 20] {
                let mut received = vec![0; len];
                worker.send_recv(peer, &pattern(1, len), peer, &mut received)?;
                assert_pattern(1, &received);
            }
            worker.close()
        })
    };
    as_ranks("tagwire run -n 2", || rank().unwrap()).expect(0, "");
}
