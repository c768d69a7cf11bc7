//! `tagwire unsupported`: the MPI functions that a file imports and Tagwire lacks.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use object::read::archive::ArchiveFile;
use object::{Object, ObjectKind, ObjectSymbol, ReadCache, ReadRef};

/// A link to the table that the MPI library is generated from. Cargo packages what it points to.
const FUNCTIONS: &str = include_str!("../functions.txt");

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The exit status is 0 if nothing is lacking, 1 if something is, and 2 if a \
    file cannot be checked."
)]
pub(crate) struct Unsupported {
    /// Programs, shared or static libraries, or object files
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
}

impl Unsupported {
    pub(crate) fn run(self) -> Result<ExitCode> {
        let (support, mut status, mut report) = (support(), 0, String::new());
        for path in &self.files {
            let file = path.display();
            let imports = imports(path).unwrap_or_else(|error| {
                eprintln!("tagwire: cannot check {file}: {error:#}");
                status = 2;
                BTreeSet::new()
            });
            for name in imports {
                let remark = match support.get(name.strip_prefix('P').unwrap_or(&name)) {
                    Some(true) => continue,
                    Some(false) => "",
                    None => " (not in the standard ABI for C)",
                };
                report += &format!("{file}: {name}{remark}\n");
                status = status.max(1);
            }
        }
        match io::stdout().write_all(report.as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(status.into()),
        }
    }
}

/// Every function of the standard ABI, and whether Tagwire implements it.
fn support() -> HashMap<&'static str, bool> {
    let (mut functions, mut is_supported) = (HashMap::new(), false);
    for line in FUNCTIONS.lines().filter(|line| !line.starts_with('#')) {
        if line.starts_with('[') {
            is_supported = !line.starts_with("[unsupported]");
        } else if let Some(name) = line.split([' ', '(']).nth(1) {
            functions.insert(name, is_supported);
        }
    }
    functions
}

/// The names of MPI's that the file uses and does not define.
fn imports(path: &Path) -> Result<BTreeSet<String>> {
    // Opening a named pipe would wait for its writer.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    let data = ReadCache::new(File::open(path)?);
    let Ok(archive) = ArchiveFile::parse(&data) else { return elf_imports(&data) };
    let members = archive.members().map(|member| elf_imports(member?.data(&data)?));
    Ok(members.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn elf_imports<'data>(data: impl ReadRef<'data>) -> Result<BTreeSet<String>> {
    let file = object::File::parse(data).context("it is not an ELF program, library or object")?;
    for library in file.import_libraries()? {
        let name = String::from_utf8_lossy(library?.name());
        let is_other = name.starts_with("libmpi.so") || name.starts_with("libmpich");
        ensure!(!is_other, "it links {name}, which has another ABI; compile it again");
    }
    let is_bytecode = file.symbol_by_name("__gnu_lto_slim").is_some();
    ensure!(!is_bytecode, "it was compiled with -flto; name the linked program instead");
    let mut symbols = file.dynamic_symbols().chain(file.symbols()).peekable();
    let is_object = file.kind() == ObjectKind::Relocatable;
    ensure!(is_object || symbols.peek().is_some(), "it has no symbol table");
    let names = symbols.filter(|it| it.is_undefined()).filter_map(|it| it.name().ok());
    let without_version = names.filter_map(|name| name.split('@').next());
    Ok(without_version.filter(|name| is_mpi(name)).map(str::to_owned).collect())
}

/// Fortran's names are in lower case, and end with an underscore.
fn is_mpi(name: &str) -> bool {
    let name = name.strip_prefix(['P', 'p']).unwrap_or(name);
    let is_fortran = name.starts_with("mpi_") && name.ends_with('_');
    name.starts_with("MPI_") || name.starts_with("MPIX_") || is_fortran
}
