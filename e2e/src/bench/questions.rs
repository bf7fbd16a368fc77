//! Which figure goes in which cell of `docs/benchmarks.md`, whose tables each answer one question.

pub struct Row {
    /// The one that gives all its figures.
    pub measure: &'static str,
    /// The text of its first cell, which no other row has.
    pub label: String,
    /// The name of the figure for each further cell. A cell without one is left as it is.
    pub figures: Vec<Option<String>>,
}

/// Each column's word takes the place of the `*` in `figure`. An empty word names no figure.
fn row(measure: &'static str, label: &str, figure: &str, columns: &[&str]) -> Row {
    let name = |word: &&str| (!word.is_empty()).then(|| figure.replace('*', word));
    Row { measure, label: label.into(), figures: columns.iter().map(name).collect() }
}

pub fn rows() -> Vec<Row> {
    [
        does_a_gpu_job_notice(),
        survival(),
        speed_guards(),
        how_much_work(),
        against_stock(),
        how_large_a_cluster(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// The columns are the twin, evictable pods and scavengers.
fn does_a_gpu_job_notice() -> Vec<Row> {
    let replays = |label, figure| {
        let figure = format!("Replays, {figure}: *");
        row("Replays", label, &figure, &["twin", "evictable", "scavenger"])
    };
    let speed = |measure, label: &str, figure: &str| {
        let figure = format!("Speed beside *, {figure}");
        row(measure, label, &figure, &["", "evictable pods", "scavengers"])
    };
    let start = "GPU pod created to Running, our scheduler, s: *";
    let mut rows = vec![
        replays("GPUs allocated in the replays, %", "% of GPUs allocated"),
        replays("Multi-GPU pods placed in the replays", "multi-GPU pods placed"),
        replays("Mean wait in the replays, s", "mean GPU wait, s"),
        row("Start", "Time to start on a kubelet, s", start, &["empty node", "", "scavengers"]),
        speed("Unisolated", "Speed, BestEffort, isolation off", "BestEffort, isolation off"),
    ];
    for class in ["BestEffort", "Burstable", "Guaranteed"] {
        rows.push(speed("Isolated", &format!("Speed, {class}"), class));
    }
    for class in ["Burstable", "Guaranteed"] {
        let label = format!("Speed on taking borrowed CPU back, {class}");
        let figure = "Speed in the first second after waking, *";
        rows.push(row("Borrowing", &label, figure, &["", "", class]));
    }
    rows
}

/// The columns are cgroup v1 and v2, which have a measure each.
fn survival() -> Vec<Row> {
    let mut rows = Vec::new();
    for (label, figure) in [
        ("Trials", "trials"),
        (
            "GPU pods that died, and survive alone",
            "GPU pods that died beside backfill and survived alone",
        ),
        ("Backfill pods ended", "backfill pods ended"),
        ("Of those, gracefully", "of those, gracefully"),
        ("Fastest growth, MiB a second", "fastest growth reached, MiB a second"),
    ] {
        let figure = format!("cgroup *, {figure}");
        rows.push(row("Survival", label, &figure, &["v1", ""]));
        rows.push(row("SurvivalV2", label, &figure, &["", "v2"]));
    }
    rows
}

/// The disk's columns are cgroup v1 without the guard, v1 and v2. `maxSlowdown` has one column.
fn speed_guards() -> Vec<Row> {
    let mut rows = Vec::new();
    for label in ["Reading beside writers", "Saving beside writers"] {
        rows.push(row("UnguardedDisk", label, "*, isolation off", &[label, "", ""]));
    }
    for label in [
        "Reading beside writers",
        "Reading beside readers",
        "Saving beside writers",
        "Saving beside readers",
        "Backfill's speed on a disk that the GPU pod leaves alone",
    ] {
        rows.push(row("Disk", label, "*", &["", label, ""]));
        rows.push(row("DiskV2", label, "*, cgroup v2", &["", "", label]));
    }
    let slowdown = [
        "Speed beside a harmful neighbour, at first",
        "Minutes until it is under the limit",
        "Speed beside a harmful neighbour, after that",
        "Work of a harmless neighbour",
    ];
    rows.extend(slowdown.map(|label| row("Slowdown", label, "*", &[label])));
    rows
}

/// The columns are scavengers and evictable pods, first with the long jobs and then without.
fn how_much_work() -> Vec<Row> {
    let work = |label: &str, figure: &str| {
        let sets = ["Replays", "Replays without long jobs"].into_iter();
        let both = |set| ["scavenger", "evictable"].map(|who| format!("{set}, {figure}: {who}"));
        let figures = sets.flat_map(both).map(Some).collect();
        Row { measure: "Replays", label: label.into(), figures }
    };
    let mut rows = vec![
        work("Core-hours finished", "core-hours finished"),
        work("Core-hours still running at the end", "core-hours still running"),
        work("Core-hours lost", "core-hours lost"),
        work("Lost, % of finished or lost", "% lost"),
        work("Evictions", "evictions"),
    ];
    for length in ["up to an hour", "an hour to a day", "a day to a week"] {
        rows.push(work(
            &format!("Lost by jobs of {length}, %"),
            &format!("% lost by jobs of {length}"),
        ));
    }
    let mut longest = work("Lost by jobs of over a week, %", "% lost by jobs of over a week");
    longest.figures[2..].fill(None);
    rows.push(longest);
    rows
}

/// The columns are the tainted, the tuned and our own cluster. `make fill` measures the fill's first two.
fn against_stock() -> Vec<Row> {
    let all = ["tainted", "tuned", "ours"];
    let lending = ["", "tuned", "ours"];
    let fill = |label, figure| row("Fill", label, "Fill, % of *", &["", "", figure]);
    vec![
        fill("GPUs allocated in the fill, %", "GPUs allocated"),
        fill("CPU demand running in the fill, %", "CPU-only demand running"),
        row("Churn", "GPUs allocated under churn, %", "Churn, % of GPUs allocated: *", &all),
        row(
            "Churn",
            "Core-seconds finished under churn",
            "Churn, core-seconds finished: *",
            &lending,
        ),
        row("Churn", "Core-seconds lost under churn", "Churn, core-seconds lost: *", &lending),
        row(
            "Preemption",
            "Time to preempt and bind, ms",
            "GPU pod created to bound, ms: *",
            &lending,
        ),
    ]
}

/// The columns are stock Kubernetes and our own cluster.
fn how_large_a_cluster() -> Vec<Row> {
    let ours = |measure, label, figure| row(measure, label, "*", &["", figure]);
    let mut rows = vec![
        ours(
            "Backlog",
            "Time to bind a GPU pod with no backlog, ms",
            "Backlog, GPU pod created to bound, ms: none waiting",
        ),
        ours(
            "Backlog",
            "Time to bind it while 5,000 pods wait, ms",
            "Backlog, GPU pod created to bound, ms: 5,000 waiting",
        ),
        ours("Scale", "Time to choose among 5,000 nodes, ms", "Filter with 5,000 names, median ms"),
        ours(
            "Scale",
            "Operator's memory with 5,000 nodes and 50,000 pods, MiB",
            "Operator peak memory, MiB",
        ),
        ours(
            "Scale",
            "The same with 40,000 GPUs through DRA, MiB",
            "DRA, operator peak memory, MiB",
        ),
        ours(
            "Footprint",
            "Device plugin's memory with 110 pods, MiB",
            "Device plugin with 110 pods, MiB",
        ),
        ours("Footprint", "Its CPU, % of a core", "Device plugin with 110 pods, % of a core"),
    ];
    for mix in ["backfill alone", "half backfill", "trace's mix"] {
        let (label, figure) =
            (format!("Pods bound a second, {mix}"), format!("Pods per second, {mix}: *"));
        rows.push(row("Throughput", &label, &figure, &["stock sampling", "ours"]));
    }
    rows
}
