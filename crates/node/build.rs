//! Compiles the sandbox's one program, which the agent packs into an image on each node.

use std::env;
use std::process::Command;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=sandbox/pause.rs");
    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc.args(["sandbox/pause.rs", "--edition=2024", "-Dwarnings", "--target", &env::var("TARGET")?]);
    rustc.args(["-Copt-level=s", "-Cpanic=abort", "-Clto", "-Cstrip=symbols", "-Ctarget-feature=+crt-static"]);
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    match rustc.arg("--out-dir").arg(env::var("OUT_DIR")?).status()? {
        status if status.success() => Ok(()),
        status => Err(format!("cannot compile sandbox/pause.rs: {status}").into()),
    }
}
