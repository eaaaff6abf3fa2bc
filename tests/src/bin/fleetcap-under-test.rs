//! The `fleetcap` binary, built here too because cargo gives tests only their own package's binaries.

fn main() -> std::process::ExitCode {
    fleetcap_tests::real::pod::main_or_fleetcap()
}
