//! Taking figures, and printing their medians, spreads and ratios.

use std::time::Instant;

use anyhow::Result;

/// A row for each measure, and a column for each contender. Ratios are to the first contender.
pub struct Figures {
    title: String,
    contenders: Vec<String>,
    rows: Vec<(&'static str, Vec<Vec<f64>>)>,
}

impl Figures {
    pub fn new(title: impl Into<String>, contenders: &[impl ToString]) -> Self {
        let (title, contenders) = (title.into(), contenders.iter().map(ToString::to_string));
        eprintln!("{title}");
        Self { title, contenders: contenders.collect(), rows: Vec::new() }
    }

    pub fn columns(&self) -> usize {
        self.contenders.len()
    }

    pub fn note(&mut self, measure: &'static str, contender: usize, value: f64) {
        eprintln!("  {}: {measure}: {value:.2}", self.contenders[contender]);
        let known = self.rows.iter().position(|(name, _)| *name == measure);
        let row = known.unwrap_or_else(|| {
            self.rows.push((measure, vec![Vec::new(); self.contenders.len()]));
            self.rows.len() - 1
        });
        self.rows[row].1[contender].push(value);
    }

    /// As a Markdown table.
    pub fn print(mut self) {
        println!("\n| {} | {} |", self.title, self.contenders.join(" | "));
        println!("|---|{}", "---|".repeat(self.contenders.len()));
        for (measure, series) in &mut self.rows {
            series.iter_mut().for_each(|values| values.sort_by(f64::total_cmp));
            let first = quantile(&series[0], 0.5).filter(|median| *median > 0.0);
            let cells = series.iter().enumerate().map(|(place, values)| {
                cell(values, first.filter(|_| place > 0)).unwrap_or_default()
            });
            println!("| {measure} | {} |", cells.collect::<Vec<_>>().join(" | "));
        }
        println!();
    }
}

fn cell(sorted: &[f64], beside: Option<f64>) -> Option<String> {
    let (least, median, most) = (*sorted.first()?, quantile(sorted, 0.5)?, *sorted.last()?);
    let spread = (least < most).then(|| format!(" ({} to {})", short(least), short(most)));
    let ratio = beside.map(|first| format!(", ×{:.2}", median / first));
    Some([Some(short(median)), spread, ratio].into_iter().flatten().collect())
}

fn short(value: f64) -> String {
    let decimals = match value {
        _ if value.fract() == 0.0 || value >= 100.0 => 0,
        10.0.. => 1,
        _ => 2,
    };
    format!("{value:.decimals$}")
}

/// Between the two nearest values, so the median of an even number is their mean.
pub fn quantile(sorted: &[f64], share: f64) -> Option<f64> {
    let place = sorted.len().checked_sub(1)? as f64 * share;
    let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
    Some(below + (above - below) * place.fract())
}

pub fn seconds<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    work().map(|_| start.elapsed().as_secs_f64())
}

/// Every contender once in each round, and a different one first each time.
pub fn in_turn(rounds: u32, contenders: usize) -> impl Iterator<Item = usize> {
    (0..rounds as usize)
        .flat_map(move |round| (0..contenders).map(move |place| (round + place) % contenders))
}
