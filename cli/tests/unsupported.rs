//! `tagwire unsupported`, on files that the C compiler makes.

use std::fs;
use std::path::Path;
use std::process::Command;

/// Compiles a function that calls all of `names` into `folder/file`.
fn compile(folder: &Path, file: &str, flags: &[&str], names: &[&str]) {
    let calls: String = names.iter().map(|name| format!("void {name}(void); {name}();")).collect();
    let source = format!("void MPI_File_close(void) {{}} int main(void) {{ {calls} }}");
    fs::write(folder.join("source.c"), source).unwrap();
    let mut cc = Command::new("cc");
    cc.current_dir(folder).args(["source.c", "-fPIC", "-o", file]).args(flags);
    assert!(cc.status().unwrap().success());
}

fn list(folder: &Path, files: &[&str]) -> (Option<i32>, String, String) {
    let mut tagwire = Command::new(env!("CARGO_BIN_EXE_tagwire"));
    let output = tagwire.current_dir(folder).arg("unsupported").args(files).output().unwrap();
    (output.status.code(), output.stdout.try_into().unwrap(), output.stderr.try_into().unwrap())
}

#[test]
fn only_the_imports_that_tagwire_lacks_are_listed() {
    let _watchdog = testkit::watchdog();
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let fine = ["MPI_Init", "PMPI_Send_c", "MPI_File_close", "mpi_helper", "PMI_Init"];
    compile(folder, "fine.so", &["-shared"], &fine);
    assert_eq!(list(folder, &["fine.so"]), (Some(0), String::new(), String::new()));

    let names = ["MPI_Init", "PMPI_File_open", "MPI_Comm_spawn", "MPIX_Comm_revoke", "mpi_init_"];
    for (file, flags) in [("stripped.so", &["-shared", "-s"][..]), ("object.o", &["-c"])] {
        compile(folder, file, flags, &names);
        let expected = format!(
            "{file}: MPIX_Comm_revoke (not in the standard ABI for C)\n{file}: MPI_Comm_spawn\n\
             {file}: PMPI_File_open\n{file}: mpi_init_ (not in the standard ABI for C)\n"
        );
        assert_eq!(list(folder, &[file, "fine.so"]), (Some(1), expected, String::new()));
    }
}

#[test]
fn a_file_that_cannot_be_checked_is_named_and_the_rest_are_still_listed() {
    let _watchdog = testkit::watchdog();
    let folder = tempfile::tempdir().unwrap();
    compile(folder.path(), "a.o", &["-c"], &["MPI_Session_init"]);
    let archived = Command::new("ar").current_dir(&folder).args(["rc", "a.a", "a.o"]).status();
    assert!(archived.unwrap().success());
    compile(folder.path(), "libmpi.so", &["-shared"], &[]);
    compile(folder.path(), "other.so", &["-shared", "-L.", "-Wl,--no-as-needed", "-lmpi"], &[]);
    for (file, why) in [
        ("source.c", "not an ELF"),
        ("missing", "No such"),
        (".", "not a regular"),
        ("other.so", "links libmpi.so, which has another ABI"),
    ] {
        let (status, out, err) = list(folder.path(), &[file, "a.a"]);
        assert_eq!((status, out.as_str()), (Some(2), "a.a: MPI_Session_init\n"));
        assert!(err.contains(&format!("cannot check {file}: ")) && err.contains(why), "{err}");
    }
}
