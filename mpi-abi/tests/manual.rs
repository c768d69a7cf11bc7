//! The repository's manual, which a packaged crate does not have.

#[test]
fn the_manual_lists_what_the_table_supports() {
    let list = include_str!(concat!(env!("OUT_DIR"), "/supported.md"));
    let manual = include_str!("../../docs/mpi.md");
    assert!(manual.contains(&format!("\n\n{list}\n")), "docs/mpi.md should have:\n{list}");
}
