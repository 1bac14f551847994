//! The released command line and annotations, against their snapshots.

#[path = "../../../tests/released/snapshot.rs"]
mod snapshot;

use clap::{Arg, Command, CommandFactory};

use super::Cli;
use crate::config;
use crate::model::{Labels, Steering, read_weight};

fn spellings(argument: &Arg) -> Vec<String> {
    let longs =
        (argument.get_long().into_iter()).chain(argument.get_all_aliases().unwrap_or_default());
    let mut spellings: Vec<_> = longs.map(|long| format!("--{long}")).collect();
    spellings.extend(argument.get_short().map(|short| format!("-{short}")));
    spellings.extend(
        argument
            .get_index()
            .map(|index| format!("argument {index}")),
    );
    spellings
}

fn describe(command: &Command, path: &str, facts: &mut Vec<String>) {
    facts.push(path.to_owned());
    for argument in command.get_arguments() {
        for spelling in spellings(argument) {
            let (flag, values) = (
                format!("{path} {spelling}"),
                argument.get_num_args().unwrap(),
            );
            let need = if argument.is_required_set() {
                "required"
            } else {
                "optional"
            };
            facts.push(format!(
                "{flag}: {need}, {values} values, default {:?}",
                argument.get_default_values()
            ));
            for choice in argument.get_possible_values() {
                facts.extend(
                    choice
                        .get_name_and_aliases()
                        .map(|name| format!("{flag}={name}")),
                );
            }
        }
    }
    // clap's own `help` only repeats the names of the others.
    for subcommand in command
        .get_subcommands()
        .filter(|command| command.get_name() != "help")
    {
        let name = subcommand.get_name();
        facts.extend(
            subcommand
                .get_all_aliases()
                .map(|alias| format!("{path} {alias}: {name}")),
        );
        // Its flags are the proxy's, which the last fact here vouches for.
        if name == "check" {
            let lacks = |flag: &&Arg| {
                !subcommand
                    .get_arguments()
                    .any(|own| own.get_id() == flag.get_id())
            };
            let lacking: Vec<_> = command
                .get_arguments()
                .filter(lacks)
                .map(Arg::get_id)
                .collect();
            facts.push(format!("{path} {name}: every flag but {lacking:?}"));
        } else {
            describe(subcommand, &format!("{path} {name}"), facts);
        }
    }
}

#[test]
fn subcommands_and_flags_stay() {
    let (mut command, mut facts) = (Cli::command(), Vec::new());
    command.build();
    describe(&command, "proxy-agent", &mut facts);
    snapshot::assert_kept("command-line", facts);
}

#[test]
fn defaults_and_fields_of_the_configuration_file_stay() {
    let facts = config::table::all().map(|setting| {
        let (flag, field, default) = (setting.flag, setting.field, setting.default);
        format!("flag {flag:?}, field {field:?}, default {default:?}")
    });
    snapshot::assert_kept("settings", facts);
}

/// An unknown name or value is a problem, so one that gives none is still read.
#[test]
fn annotations_stay() {
    let is_read = |fact: &String| {
        let (kind, pairs) = fact.split_once(' ').unwrap();
        let pairs = pairs.split(' ').map(|pair| pair.split_once('=').unwrap());
        let annotations: Labels = pairs
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        if kind != "Service" {
            return matches!(read_weight(&annotations, kind), Ok(Some(_)));
        }
        let (selector, mut problems) = ([("app".into(), "web".into())].into(), Vec::new());
        Steering::read(&annotations, selector, &mut problems);
        problems.is_empty()
    };
    snapshot::assert_kept(
        "annotations",
        snapshot::read("annotations").into_iter().filter(is_read),
    );
}
