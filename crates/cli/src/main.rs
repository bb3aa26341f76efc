//! The `shardkeep` command.

fn main() -> std::process::ExitCode {
    shardkeep_cli::run(std::env::args_os()).into()
}
