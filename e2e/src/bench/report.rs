//! Figures with their spread over the repeats, set against their targets.

use std::fmt;

use crate::samples::spread;

#[derive(Clone, Copy, Debug)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Figure {
    pub name: String,
    /// One for each repeat.
    values: Vec<f64>,
    pub target: Option<Target>,
    is_ratio: bool,
}

impl Figure {
    pub fn spread(&self) -> [f64; 3] {
        spread(&self.values)
    }

    pub fn target(&mut self, target: Target) {
        self.target = Some(target);
    }

    pub fn is_met(&self) -> Option<bool> {
        let [_, median, _] = self.spread();
        self.target.map(|target| match target {
            Target::AtLeast(bound) => median >= bound,
            Target::AtMost(bound) => median <= bound,
        })
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [least, median, most] = self.spread();
        let target = match self.target {
            None => String::new(),
            Some(Target::AtLeast(bound)) => format!("at least {bound}"),
            Some(Target::AtMost(bound)) => format!("at most {bound}"),
        };
        let verdict = self.is_met().map_or("", |met| if met { ": met" } else { ": MISSED" });
        write!(f, "| {} | {median:.2} | {least:.2} to {most:.2} | {target}{verdict} |", self.name)
    }
}

#[derive(Default)]
pub struct Report(Vec<Figure>);

impl Report {
    /// Adds one repeat's value to the figure of this name.
    pub fn value(&mut self, name: impl Into<String>, value: f64) -> &mut Figure {
        let name = name.into();
        eprintln!("  {name}: {value:.2}");
        let index = self.0.iter().position(|figure| figure.name == name).unwrap_or_else(|| {
            self.0.push(Figure { name, values: Vec::new(), target: None, is_ratio: false });
            self.0.len() - 1
        });
        self.0[index].values.push(value);
        &mut self.0[index]
    }

    /// The same, for ours against a baseline of the same repeat. These are plotted.
    pub fn ratio(&mut self, name: &str, ours: f64, baseline: f64) -> &mut Figure {
        let figure = self.value(name, ours / baseline);
        figure.is_ratio = true;
        figure
    }

    /// The ratios that have a target.
    pub fn judged_ratios(&self) -> impl DoubleEndedIterator<Item = &Figure> {
        self.0.iter().filter(|figure| figure.is_ratio && figure.target.is_some())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "| Measure | Median | Range | Target |\n| --- | --- | --- | --- |")?;
        self.0.iter().try_for_each(|figure| writeln!(f, "{figure}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_judged_by_the_median_and_a_miss_is_said() {
        let mut report = Report::default();
        for ours in [3.0, 1.0, 0.5] {
            report.ratio("speed", ours, 2.0).target(Target::AtLeast(1.0));
        }
        assert!(
            report.to_string().ends_with("| speed | 0.50 | 0.25 to 1.50 | at least 1: MISSED |\n")
        );
    }
}
