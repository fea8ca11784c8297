//! Compiles `softrnic-capi` into a static archive.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::{Result, path_in, run};

/// The crates that go into the archive, by their folder in the workspace.
const CRATES: [&str; 5] = ["capi", "netdev", "rxe", "verbs", "wire"];

/// Compiles the crate in `source` for the outer build's target and profile.
pub(crate) fn build(source: &Path, out: &Path) -> Result<PathBuf> {
    let (target, profile) = (env::var("TARGET")?, env::var("PROFILE")?);
    // Each set of features has its own OUT_DIR, at PROFILE/build/PACKAGE/out. They share the work.
    let builds = out.ancestors().nth(2).filter(|directory| directory.ends_with("build"));
    let target_dir = builds.unwrap_or(out).join("softrnic-dropin");
    let cargo = |manifest: &Path| -> Result<Command> {
        let mut command = Command::new(path_in("CARGO")?);
        command.args(["rustc", "--lib", "--crate-type", "staticlib", "--target", &target]);
        command.args((profile == "release").then_some("--release"));
        command.arg("--manifest-path").arg(manifest).arg("--target-dir").arg(&target_dir);
        // The outer Cargo holds the lock on its own directories. Panics must unwind to be caught.
        command.env("CARGO_BUILD_BUILD_DIR", &target_dir).env_remove("RUSTC_WORKSPACE_WRAPPER");
        command
            .envs(["DEV", "RELEASE"].map(|name| (format!("CARGO_PROFILE_{name}_PANIC"), "unwind")));
        Ok(command)
    };

    let parent = source.parent().ok_or("the crate's directory has no parent")?;
    if source.ends_with("capi") {
        for input in CRATES.iter().chain(&["Cargo.toml", "Cargo.lock"]) {
            println!("cargo::rerun-if-changed={}", parent.join(input).display());
        }
        run(cargo(&source.join("Cargo.toml"))?.arg("--locked"))?;
    } else {
        let manifest = wrap_packages(parent, out)?;
        // The outer build has fetched everything, unless it chose newer versions than the lock's.
        run(cargo(&manifest)?.arg("--offline")).or_else(|_| run(&mut cargo(&manifest)?))?;
    }
    Ok(target_dir.join(target).join(profile).join("libsoftrnic_capi.a"))
}

/// Packaged crates lie side by side in a registry's or a vendor's directory, with no workspace.
/// This writes one around them, which starts from the versions in this package's lock file.
fn wrap_packages(packages: &Path, out: &Path) -> Result<PathBuf> {
    let version = env::var("CARGO_PKG_VERSION")?;
    let mut patches = String::new();
    for name in CRATES.map(|folder| format!("softrnic-{folder}")) {
        let candidates = [packages.join(format!("{name}-{version}")), packages.join(&name)];
        let found = candidates.iter().find(|directory| directory.is_dir());
        let found = found.ok_or(format!("{name} {version} is not in {}", packages.display()))?;
        patches += &format!("{name} = {{ path = {found:?} }}\n");
    }
    let manifest = format!(
        r#"[workspace]
[package]
name = "softrnic-dropin"
edition = "2024"
[lib]
name = "softrnic_capi"
path = "lib.rs"
[dependencies]
inner = {{ package = "softrnic-capi", version = "={version}" }}
[profile.release]
lto = "thin"
[patch.crates-io]
{patches}"#
    );
    let wrapper = out.join("wrapper");
    fs::create_dir_all(&wrapper)?;
    fs::write(wrapper.join("Cargo.toml"), manifest)?;
    fs::write(wrapper.join("lib.rs"), "extern crate inner;\n")?;
    if let Ok(lock) = fs::read(path_in("CARGO_MANIFEST_DIR")?.join("Cargo.lock")) {
        fs::write(wrapper.join("Cargo.lock"), lock)?;
    }
    Ok(wrapper.join("Cargo.toml"))
}
