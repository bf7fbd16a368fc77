//! The flags that name a trace, and what they hold.

use std::path::PathBuf;

use anyhow::Result;
use gpu_backfill_cli::trace::{Node, Pod, read_nodes, read_pods};

#[derive(clap::Args)]
pub struct TraceFiles {
    /// The trace's node list, such as openb_node_list_all_node.csv
    #[arg(long, value_name = "CSV")]
    nodes: PathBuf,
    /// The trace's pod list, such as openb_pod_list_cpu250.csv
    #[arg(long, value_name = "CSV")]
    pods: PathBuf,
}

pub struct Trace {
    pub nodes: Vec<Node>,
    pub pods: Vec<Pod>,
}

impl TraceFiles {
    pub fn read(&self) -> Result<Trace> {
        Ok(Trace { nodes: read_nodes(&self.nodes)?, pods: read_pods(&self.pods)? })
    }
}
