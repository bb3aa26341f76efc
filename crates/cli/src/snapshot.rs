//! Checks the flags against `flags.txt`. Scripts depend on every line of that file, so a release
//! may add lines but never change one.

use clap::{Arg, Command, CommandFactory};

use crate::arguments::Arguments;

fn describe(argument: &Arg) -> String {
    let position = || format!("#{}", argument.get_index().unwrap_or_default());
    let mut words = vec![argument.get_long().map_or_else(position, |it| format!("--{it}"))];
    words.extend(argument.get_short().map(|it| format!("-{it}")));
    words.push(format!("{:?}", argument.get_action()));
    words.extend(argument.is_required_set().then(|| "required".into()));
    if argument.get_action().takes_values() {
        words.extend(argument.get_default_values().iter().map(|it| format!("={}", it.display())));
        words.extend(argument.get_possible_values().iter().map(|it| it.get_name().into()));
    }
    words.join(" ")
}

fn lines(command: &Command) -> Vec<String> {
    let own = command.get_arguments().filter(|it| command.has_subcommands() || !it.is_global_set());
    let below = command.get_subcommands().filter(|it| it.get_name() != "help").flat_map(lines);
    own.map(describe).chain(below).map(|it| format!("{} {it}", command.get_name())).collect()
}

#[test]
fn the_flags_are_those_of_the_snapshot() {
    let mut command = Arguments::command();
    command.build();
    let found = lines(&command).join("\n") + "\n";
    assert!(found == include_str!("../flags.txt"), "the flags are now:\n{found}");
}
