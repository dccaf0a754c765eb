//! rmcp doing one job: `rmcp-peer current-thread|multi-thread JOB_FILE [--once]`. It behaves as `drivers.py` describes.

use std::{
    collections::BTreeMap,
    env, fs, io,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rmcp::{
    ClientLifecycleMode, ClientServiceExt, Peer, RoleClient,
    model::{CallToolRequestParams, JsonObject, ProtocolVersion},
    service::RunningService,
    transport::{
        StreamableHttpClientTransport, TokioChildProcess, streamable_http_client::StreamableHttpClientTransportConfig,
    },
};
use rustix::time::{ClockId, clock_gettime};
use serde::Deserialize;
use tokio::{process::Command, runtime::Builder, task::JoinSet};

// rmcp frees its buffers after each large message. With glibc's allocator, large calls take twice the CPU in some runs.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// The parts of a `timing.Job` that the race uses. The tool is always `echo`.
#[derive(Deserialize)]
struct Job {
    servers: BTreeMap<String, Address>,
    arguments: Echo,
    in_flight: usize,
    listed_tools: usize,
    ca_file: Option<PathBuf>,
    peer_mode: String,
    peer_defaults: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Address {
    Url(String),
    Command(Vec<String>),
}

#[derive(Deserialize)]
struct Echo {
    text: String,
}

struct Server {
    client: RunningService<RoleClient, ()>,
    tool_count: usize,
}

/// What the timed parts of a round add up to.
#[derive(Default)]
struct Tally {
    count: usize,
    wall: Duration,
    cpu: Duration,
}

impl Tally {
    async fn time<T>(&mut self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
        let (cpu_before, started) = (cpu_time()?, Instant::now());
        let outcome = work.await;
        self.wall += started.elapsed();
        self.cpu += cpu_time()? - cpu_before;
        outcome
    }
}

/// Gives each future a task, so that the multi-thread runtime can use every core.
async fn at_once<T: Send + 'static>(
    futures: impl Iterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<Vec<T>> {
    futures.collect::<JoinSet<_>>().join_all().await.into_iter().collect()
}

fn http_transport(job: &Job, url: &str) -> Result<StreamableHttpClientTransport<reqwest::Client>> {
    if job.peer_defaults {
        return Ok(StreamableHttpClientTransport::from_uri(url));
    }
    let roots = match &job.ca_file {
        Some(path) => reqwest::Certificate::from_pem_bundle(&fs::read(path)?)?,
        None => Vec::new(),
    };
    // By default rmcp opens a connection for each request, and has at most 16 in flight.
    let client = reqwest::Client::builder().tcp_nodelay(true).no_proxy().tls_certs_only(roots).build()?;
    let config = StreamableHttpClientTransportConfig::with_uri(url).max_concurrent_requests(job.in_flight);
    Ok(StreamableHttpClientTransport::with_client(client, config))
}

async fn connect_one(job: &Job, address: &Address) -> Result<Server> {
    let lifecycle = match job.peer_mode.as_str() {
        "legacy" => ClientLifecycleMode::Initialize,
        _ => {
            ClientLifecycleMode::Auto { preferred_versions: vec![ProtocolVersion::V_2026_07_28], legacy_version: None }
        }
    };
    let client = match address {
        Address::Url(url) => ().serve_with_lifecycle(http_transport(job, url)?, lifecycle).await?,
        Address::Command(words) => {
            let mut command = Command::new(&words[0]);
            command.args(&words[1..]);
            ().serve_with_lifecycle(TokioChildProcess::new(command)?, lifecycle).await?
        }
    };
    let tool_count = client.list_all_tools().await?.len();
    Ok(Server { client, tool_count })
}

async fn connect(job: &'static Job) -> Result<Vec<Server>> {
    at_once(job.servers.values().map(|address| connect_one(job, address))).await
}

async fn close(servers: Vec<Server>) -> Result<()> {
    at_once(servers.into_iter().map(|server| async { Ok(server.client.cancel().await?) })).await?;
    Ok(())
}

/// One caller, with one call in flight at a time. It takes a `Peer`, since `RunningService` copies the arguments again.
async fn lane(peer: Peer<RoleClient>, text: String, deadline: Instant) -> Result<usize> {
    let mut calls = 0;
    while calls == 0 || Instant::now() < deadline {
        let arguments = JsonObject::from_iter([("text".into(), text.as_str().into())]);
        let result = peer.call_tool(CallToolRequestParams::new("echo").with_arguments(arguments)).await?;
        let echoed = result.content.first().and_then(|content| content.as_text());
        ensure!(echoed.is_some_and(|echoed| echoed.text == text), "a reply was wrong");
        calls += 1;
    }
    Ok(calls)
}

async fn time_calls(job: &Job, servers: &[Server], length: Duration) -> Result<Tally> {
    let (mut tally, deadline) = (Tally::default(), Instant::now() + length);
    let lanes = (0..job.in_flight).map(|number| {
        let peer = servers[number % servers.len()].client.peer().clone();
        lane(peer, format!("{}{number}", job.arguments.text), deadline)
    });
    tally.count = tally.time(at_once(lanes)).await?.iter().sum();
    Ok(tally)
}

/// Times from nothing to every tool listed. Closing is left out.
async fn time_connections(job: &'static Job, length: Duration) -> Result<Tally> {
    let (mut tally, deadline) = (Tally::default(), Instant::now() + length);
    while tally.count == 0 || Instant::now() < deadline {
        let servers = tally.time(connect(job)).await?;
        tally.count += servers.len();
        let listed: usize = servers.iter().map(|server| server.tool_count).sum();
        close(servers).await?;
        ensure!(listed == job.listed_tools, "{listed} tools were listed, not {}", job.listed_tools);
    }
    Ok(tally)
}

fn answer_rounds(measure: impl Fn(Duration) -> Result<Tally>) -> Result<()> {
    println!("ready");
    for line in io::stdin().lines() {
        let Tally { count, wall, cpu } = measure(Duration::try_from_secs_f64(line?.parse()?)?)?;
        println!("{count} {} {}", wall.as_secs_f64(), cpu.as_secs_f64());
    }
    Ok(())
}

fn main() -> Result<()> {
    const USAGE: &str = "usage: rmcp-peer current-thread|multi-thread JOB_FILE [--once]";
    let mut args = env::args().skip(1);
    let mut builder = match args.next().as_deref() {
        Some("current-thread") => Builder::new_current_thread(),
        Some("multi-thread") => Builder::new_multi_thread(),
        _ => bail!(USAGE),
    };
    let runtime = builder.enable_all().build()?;
    let job: &Job = Box::leak(serde_json::from_slice(&fs::read(args.next().context(USAGE)?)?)?);
    let once = args.any(|flag| flag == "--once");

    if job.listed_tools > 0 && !once {
        return answer_rounds(|length| runtime.block_on(time_connections(job, length)));
    }
    let servers = runtime.block_on(connect(job))?;
    let measure = |length| runtime.block_on(time_calls(job, &servers, length));
    if once {
        measure(Duration::ZERO)?;
    } else {
        answer_rounds(measure)?;
    }
    runtime.block_on(close(servers))
}
