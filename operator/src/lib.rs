//! The operator: watches that feed the ledger, the scheduler extender, the webhook and the controllers.
//!
//! It does the I/O. Every decision comes from `gpu_backfill_policy`.

mod certificate;
mod config;
mod context;
mod controllers;
mod definition;
mod events;
mod extender;
mod leadership;
mod listen;
mod metrics;
mod probes;
#[cfg(test)]
mod testing;
mod watch;
mod webhook;

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context as _, anyhow};
use axum::serve::ListenerExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

pub use config::Config;
use context::Context;

/// Runs until SIGTERM. If any part stops, the whole process does, so that it gives up the lead.
pub async fn run(config: Config) -> anyhow::Result<()> {
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let mut terminate = signal(SignalKind::terminate())?;
    let mut access = kube::Config::infer().await.context("cannot find the cluster")?;
    // A retry inside the client would stall a bind, and hide a disruption budget's refusal.
    access.default_retry = false;
    access.connect_timeout = Some(context::CALL_TIMEOUT);
    let hostname =
        std::fs::read_to_string("/proc/sys/kernel/hostname").context("cannot read the hostname")?;
    let client = gpu_backfill_connect::client(access)?;
    let cx = Arc::new(Context::new(config, client, hostname.trim().into()));

    let mut parts = JoinSet::new();
    parts.spawn(serve(cx.config.extender_address, extender::routes(cx.clone())));
    parts.spawn(serve(cx.config.status_address, probes::routes(cx.clone())));
    parts.spawn(webhook::serve(cx.clone()));
    let mut loops = JoinSet::new();
    loops.spawn(definition::keep_applied(cx.clone()));
    loops.spawn(leadership::catch_up(cx.clone()));
    loops.spawn(metrics::keep_current(cx.clone()));
    watch::spawn(&cx, &mut loops);
    controllers::spawn(&cx, &mut loops);

    tokio::select! {
        Some(ended) = parts.join_next() => return Err(ended?.err().unwrap_or_else(|| anyhow!("a server stopped"))),
        Some(ended) = loops.join_next() => return Err(anyhow!("a control loop stopped: {ended:?}")),
        _ = terminate.recv() => {}
    }
    tracing::info!("stopping");
    cx.standing.send_modify(|standing| standing.stopping = true);
    tokio::time::sleep(cx.config.shutdown_delay.unsigned_abs()).await;
    Ok(())
}

async fn serve(address: SocketAddr, routes: axum::Router) -> anyhow::Result<()> {
    let listener = TcpListener::from_std(listen::on(address)?)?;
    let listener = listener.tap_io(|stream| drop(stream.set_nodelay(true)));
    Ok(axum::serve(listener, routes).await?)
}
