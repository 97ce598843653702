//! The `anabranch` binary.

fn main() -> std::process::ExitCode {
    anabranch_cli::main()
}
