//! How the tools print: aligned tables for people, and JSON for programs.

use std::io::{self, BufWriter, Write};

use clap::{Args, ValueEnum};
use proxy_common::FrontendKind;
use serde::Serialize;

pub use crate::text::some_of;

#[derive(Args, Clone, Copy)]
pub struct Output {
    /// How to print
    #[arg(
        long = "output",
        short,
        visible_short_alias = 'o',
        value_name = "FORMAT",
        default_value = "table"
    )]
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    #[value(alias = "text", alias = "wide")]
    Table,
    Json,
}

impl Output {
    /// Prints `items` as one JSON array, or as a table with the rows that `rows` makes of each.
    pub fn print<T: Serialize, const N: usize>(
        self,
        items: &[T],
        header: [&str; N],
        rows: impl Fn(&T) -> Vec<[String; N]>,
    ) -> io::Result<()> {
        let mut out = BufWriter::new(io::stdout().lock());
        match self.format {
            Format::Json => write_json(&mut out, items)?,
            Format::Table => write_table(&mut out, header, items.iter().flat_map(rows))?,
        }
        out.flush()
    }
}

pub fn write_json(out: &mut impl Write, value: &(impl Serialize + ?Sized)) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, value)?;
    writeln!(out)
}

pub fn write_table<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows: Vec<_> = [header.map(str::to_owned)]
        .into_iter()
        .chain(rows)
        .collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = std::array::from_fn(|column| width(column).unwrap_or(0));
    rows.iter().try_for_each(|row| write_row(out, row, widths))
}

/// An empty cell shows as `-`, so that `awk` counts the columns right.
pub fn write_row<const N: usize>(
    out: &mut impl Write,
    row: &[impl AsRef<str>; N],
    widths: [usize; N],
) -> io::Result<()> {
    for (column, (cell, width)) in row.iter().zip(widths).enumerate() {
        let cell = Some(cell.as_ref()).filter(|cell| !cell.is_empty());
        let cell = cell.unwrap_or("-");
        if column + 1 == N {
            return writeln!(out, "{cell}");
        }
        let padding = width.saturating_sub(cell.chars().count()) + 2;
        write!(out, "{cell}{}", " ".repeat(padding))?;
    }
    Ok(())
}

/// The name that Kubernetes uses.
pub fn frontend_type(kind: FrontendKind) -> &'static str {
    match kind {
        FrontendKind::ClusterIp => "ClusterIP",
        FrontendKind::NodePort => "NodePort",
        FrontendKind::ExternalIp => "ExternalIP",
        FrontendKind::LoadBalancer => "LoadBalancer",
    }
}

pub fn or_empty(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn mac(address: &[u8]) -> String {
    Vec::from_iter(address.iter().map(|byte| format!("{byte:02x}"))).join(":")
}

/// Text that may quote what a user wrote, with nothing in it that a terminal would act on.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn duration(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}

/// The name of an enum's variant as a word for output: `HalfClosed` gives `half_closed`.
pub fn word(variant: impl std::fmt::Debug) -> String {
    let mut word = String::new();
    for letter in format!("{variant:?}").chars() {
        if letter.is_uppercase() && !word.is_empty() {
            word.push('_');
        }
        word.push(letter.to_ascii_lowercase());
    }
    word
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_align_and_lines_end_without_spaces() {
        let rows = [["default/web", "", "a"], ["x", "80", "long tail"]];
        let mut out = Vec::new();
        let rows = rows.map(|row| row.map(str::to_owned));
        write_table(&mut out, ["NAME", "PORT", "REST"], rows).unwrap();
        let expected = "NAME         PORT  REST\n\
                        default/web  -     a\n\
                        x            80    long tail\n";
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
