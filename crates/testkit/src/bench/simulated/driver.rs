//! Runs one `apply` in its own process, so that its memory can be measured. Its workers are the simulated hosts.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_trait::async_trait;
use kubestead_engine::workspace::Home;
use kubestead_engine::{Engine, Event, Run, Surroundings, Ui};
use kubestead_plan::Plan;
use kubestead_protocol::{Channel, Holder};
use kubestead_providers::{ApiRoute, Claim, Inventory, MachineInfo, Machines, Provider, Reach, Transport};
use kubestead_spec::Name;
use kubestead_sys::store::Store;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

/// This first argument makes the benchmark's program run as the driver.
pub const WORD: &str = "--drive";
/// The simulated workers' addresses start here, in the range that is reserved for benchmarks. The cluster is offline,
/// so nothing reaches that range.
const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 18, 0, 1).to_bits();

struct Mixed {
    real: Arc<dyn Provider>,
    simulated: Vec<Name>,
    socket: PathBuf,
}

#[async_trait]
impl Provider for Mixed {
    async fn inventory(&self) -> Result<Inventory> {
        let mut inventory = self.real.inventory().await?;
        let host = |(name, address): (&Name, u32)| {
            (name.clone(), MachineInfo::Made { address: address.into(), running: true })
        };
        inventory.machines.extend(self.simulated.iter().zip(FIRST_ADDRESS..).map(host));
        Ok(inventory)
    }

    async fn reach(&self, node: &Name, answer: Duration, wait_timeout: Duration) -> Result<Reach> {
        if !node.as_str().contains("-w-") {
            return self.real.reach(node, answer, wait_timeout).await;
        }
        let mut stream = UnixStream::connect(&self.socket).await?;
        stream.write_all(format!("{node}\n").as_bytes()).await?;
        Ok(Reach::Agent(Channel::open(stream).await?, None))
    }

    /// Skips the check, because the real provider holds fewer nodes than the file has.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    fn claim(&self, holder: &Holder) -> Result<Claim> {
        self.real.claim(holder)
    }

    async fn transport(&self, node: &Name) -> Result<Transport> {
        self.real.transport(node).await
    }

    async fn api(&self, node: &Name) -> Result<ApiRoute> {
        self.real.api(node).await
    }

    fn seed(&self) -> Option<Store> {
        self.real.seed()
    }

    fn machines(&self) -> Result<&dyn Machines> {
        unchanged()
    }
}

fn unchanged<T>() -> Result<T> {
    bail!("every machine of a simulation runs from its start to its end")
}

struct Silent;

impl Ui for Silent {
    fn event(&self, _: Event<'_>) {}

    fn consent(&self, _: &Plan, _: bool) -> Result<()> {
        Ok(())
    }
}

/// Runs `apply`, and prints its seconds, its peak memory in megabytes, its requests to the API, and its steps.
#[tokio::main(worker_threads = 2)]
pub async fn run(agent: &Path, socket: &Path) {
    super::hosts::allow_many_files();
    let started = Instant::now();
    let file = Path::new("cluster.yaml");
    let timeout = Duration::from_secs(600);
    let Run { desired, provider: real, cache, .. } = Run::open(file, Arc::new(Silent), timeout).unwrap();
    let workers = desired.cluster.nodes().into_iter().filter(|node| !node.is_control_plane());
    let provider = Arc::new(Mixed { real, simulated: workers.map(|node| node.name).collect(), socket: socket.into() });
    let surroundings = Surroundings { home: Home::Usual, cache, agent: agent.into(), provider };
    let mut engine = Engine::new(Run::open_with(file, Arc::new(Silent), timeout, surroundings).unwrap());
    let steps = engine.apply(Default::default()).await.unwrap();
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let peak: f64 =
        status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next()?.parse().ok()).unwrap();
    println!(
        "{}",
        json!([started.elapsed().as_secs_f64(), peak * 1024.0 / 1e6, kubestead_engine::api_requests(), steps.len()])
    );
}
