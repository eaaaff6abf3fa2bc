//! The `fleetcap` binary.

fn main() -> std::process::ExitCode {
    fleetcap::main()
}
