//! The `shardkeep` command, built in this package so that its tests can find it.

fn main() -> std::process::ExitCode {
    shardkeep_cli::run(std::env::args_os()).into()
}
