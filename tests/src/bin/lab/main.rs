//! Long checks and measurements. `docs/testing.md` and `docs/performance.md` give the commands.

mod policy;
mod simulate;

use std::process::ExitCode;

use clap::Parser;

#[derive(Parser)]
enum Lab {
    /// Run seeds of the fault simulator
    Simulate(simulate::Args),
    /// Run the pooling workloads in the simulator
    Policy,
}

fn main() -> ExitCode {
    // The nodes and pods that it starts are this same program.
    if matches!(std::env::args().nth(1).as_deref(), Some("serve" | "demo-pod")) {
        return fleetcap::main();
    }
    match Lab::parse() {
        Lab::Simulate(args) => simulate::run(&args),
        Lab::Policy => policy::run(),
    }
}
