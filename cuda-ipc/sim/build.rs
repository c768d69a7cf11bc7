//! Gives the simulator the driver's name.

fn main() {
    println!("cargo::rustc-link-arg=-Wl,-soname,libcuda.so.1");
}
