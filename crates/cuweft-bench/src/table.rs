//! Markdown tables that also read well on a terminal, printed a row at a time.

use crate::measure::Timing;

/// The first columns hold text, aligned left, and the rest hold figures.
pub(crate) struct Table {
    widths: Vec<usize>,
    text_columns: usize,
}

impl Table {
    /// Prints a heading and the table's head. Each column is at least as wide as its title, padding included.
    pub(crate) fn start(heading: &str, text_columns: usize, titles: &[&str]) -> Self {
        let table = Self {
            widths: titles.iter().map(|title| title.chars().count()).collect(),
            text_columns,
        };
        let rules = table.widths.iter().enumerate().map(|(column, width)| {
            let end = if column < text_columns { "-" } else { ":" };
            "-".repeat(width - 1) + end
        });
        println!("\n### {heading}\n");
        table.row(titles.iter().map(|&title| title.to_owned()));
        table.row(rules);
        table
    }

    pub(crate) fn row(&self, cells: impl IntoIterator<Item = String>) {
        for (column, (cell, &width)) in cells.into_iter().zip(&self.widths).enumerate() {
            let cell = cell.replace('|', "\\|");
            if column < self.text_columns {
                print!("| {cell:<width$} ");
            } else {
                print!("| {cell:>width$} ");
            }
        }
        println!("|");
    }
}

/// A number with about three digits that matter.
pub(crate) fn figure(value: f64) -> String {
    match value {
        100.0.. => format!("{value:.0}"),
        10.0.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

/// A median, and half its spread as a share of it.
pub(crate) fn with_spread(timing: Timing) -> String {
    let percent = 50.0 * timing.spread_us / timing.median_us;
    format!("{} ±{percent:.0}%", figure(timing.median_us))
}

/// A cell for something that may not have been measured.
pub(crate) fn optional<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| "-".to_owned(), show)
}
