//! The `anabranch` command, as a binary of this package. Cargo builds a package's own binaries before its tests.

fn main() -> std::process::ExitCode {
    anabranch_cli::main()
}
