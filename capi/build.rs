//! Tells the build script of `softrnic`, which makes the shared library, where this crate is.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let directory = std::env::var("CARGO_MANIFEST_DIR").expect("Cargo sets CARGO_MANIFEST_DIR");
    println!("cargo::metadata=source={directory}");
}
