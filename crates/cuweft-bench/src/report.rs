//! The results of comparisons, as Markdown and as JSON.

use std::time::Duration;

use serde_json::{Value, json};

use crate::compare::{Bench, Comparison, Way};
use crate::measure::tolerance_us;
use crate::table::{Table, figure, optional, with_spread};
use crate::workloads::{Case, HEADLINE, Sizes};

/// A finished case.
pub(crate) struct Row {
    pub(crate) case: Case,
    pub(crate) sizes: Sizes,
    pub(crate) comparison: Comparison,
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

impl Row {
    pub(crate) fn to_json(&self) -> Value {
        let (Case { workload, size, .. }, result) = (&self.case, &self.comparison);
        let (workload, size) = match self.sizes {
            Sizes::Sweep => ("sweep", format!("{workload} {size}")),
            Sizes::Standard | Sizes::Small => (*workload, size.clone()),
        };
        let median = |way| result.timing(way).map(|timing| timing.median_us);
        json!({
            "workload": workload,
            "size": size,
            "baseline_us": result.baseline().map(|timing| timing.median_us),
            "baseline_spread_us": result.baseline().map(|timing| timing.spread_us),
            "cuweft_us": result.optimized().median_us,
            "cuweft_spread_us": result.optimized().spread_us,
            "identical": result.identical,
            "eager_us": median(Way::Eager),
            "serial_us": median(Way::Serial),
            "exact_us": median(Way::Exact),
            "unoptimized_us": median(Way::Unoptimized),
            "nodes_direct": result.nodes_direct,
            "nodes_written": result.nodes_written,
            "nodes_planned": result.nodes_planned,
            "arena_bytes": result.arena_bytes,
            "instantiate_ms": milliseconds(result.instantiation),
            "direct_instantiate_ms": result.direct_instantiation.map(milliseconds),
        })
    }
}

/// The table of timings, with a column for each way that is timed.
pub(crate) struct Timings {
    table: Table,
    ways: Vec<Way>,
}

impl Timings {
    pub(crate) fn start(bench: &Bench, sizes: Sizes) -> Self {
        let title = |way: &Way| match way {
            Way::Eager => " Stream, µs",
            Way::Serial => " Serial, µs",
            Way::Exact => "  Exact, µs",
            Way::Unoptimized => "Level none, µs",
            Way::Optimized => " cuweft, µs",
        };
        let ways = bench.ways();
        let mut titles = vec!["Workload   ", "Size                       "];
        titles.extend(ways.iter().map(title));
        titles.extend(["  Gain", "     Nodes", "Same bits"]);
        let heading = match sizes {
            Sizes::Standard => "Standard sizes",
            Sizes::Sweep => "Sweep",
            Sizes::Small => "Small sizes",
        };
        Self {
            table: Table::start(heading, 2, &titles),
            ways,
        }
    }

    pub(crate) fn add(&self, row: &Row) {
        let result = &row.comparison;
        let mut cells = vec![row.case.workload.to_owned(), row.case.size.clone()];
        cells.extend((self.ways.iter()).map(|&way| optional(result.timing(way), with_spread)));
        cells.extend([
            format!("{}×", figure(result.gain())),
            format!("{} → {}", result.nodes_direct, result.nodes_planned),
            if result.identical { "yes" } else { "NO" }.to_owned(),
        ]);
        self.table.row(cells);
    }
}

pub(crate) fn print_instantiation(rows: &[Row]) {
    let titles = [
        "Workload   ",
        "Size                       ",
        "Direct, ms",
        "cuweft, ms",
        "Arena, KiB",
    ];
    let table = Table::start("Instantiation, with the caches as they were", 2, &titles);
    for row in rows.iter().filter(|row| row.sizes != Sizes::Sweep) {
        let result = &row.comparison;
        table.row([
            row.case.workload.to_owned(),
            row.case.size.clone(),
            optional(result.direct_instantiation.map(milliseconds), figure),
            figure(milliseconds(result.instantiation)),
            result.arena_bytes.div_ceil(1024).to_string(),
        ]);
    }
}

/// Prints the overall mean if all of its workloads ran, and the rows where cuweft lost.
pub(crate) fn print_summary(rows: &[Row]) {
    let mean_of = |&workload: &&str| {
        let standard = rows.iter().filter(|row| row.sizes == Sizes::Standard);
        let own = standard.filter(|row| row.case.workload == workload);
        geometric_mean(own.map(|row| row.comparison.gain()).collect())
    };
    let means: Option<Vec<f64>> = HEADLINE.iter().map(mean_of).collect();
    if let Some(mut means) = means {
        means.extend(geometric_mean(means.clone()));
        let table = Table::start("Overall", 1, &["Workload      ", "  Gain"]);
        for (name, mean) in HEADLINE.into_iter().chain(["geometric mean"]).zip(means) {
            table.row([name.to_owned(), format!("{}×", figure(mean))]);
        }
    }
    let slower = rows.iter().filter(|row| {
        let baseline = row.comparison.baseline().map(|timing| timing.median_us);
        baseline.is_some_and(|baseline| is_slower(row.comparison.optimized().median_us, baseline))
    });
    let slower: Vec<_> = slower.map(|row| row.case.to_string()).collect();
    let list = if slower.is_empty() {
        "none".to_owned()
    } else {
        slower.join("; ")
    };
    println!("\nSlower than the baseline by more than 2% and 1 µs: {list}");
}

fn is_slower(time_us: f64, baseline_us: f64) -> bool {
    time_us > baseline_us + tolerance_us(baseline_us)
}

fn geometric_mean(values: Vec<f64>) -> Option<f64> {
    let logarithms = values.iter().map(|value| value.ln());
    (!values.is_empty()).then(|| (logarithms.sum::<f64>() / values.len() as f64).exp())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_counts_only_past_both_margins() {
        assert!(!is_slower(7.9, 7.0) && is_slower(8.1, 7.0));
        assert!(!is_slower(1019.0, 1000.0) && is_slower(1021.0, 1000.0));
    }

    #[test]
    fn the_mean_is_geometric() {
        assert!((geometric_mean(vec![2.0, 8.0]).unwrap() - 4.0).abs() < 1e-12);
        assert_eq!(geometric_mean(Vec::new()), None);
    }
}
