//! Speaking the agent protocol to a real node, as another run would.

use std::time::Duration;

use kubestead_protocol::{Channel, Holder, Report, Request, Response};
use kubestead_providers::Reach;
use kubestead_providers::artifacts::Cache;
use kubestead_testkit::{Cluster, WAIT_TIMEOUT};
use tokio::runtime::Runtime;

pub struct Agent {
    channel: Channel,
    carrier: Option<Box<tokio::process::Child>>,
    runtime: Runtime,
}

impl Agent {
    pub fn of(cluster: &Cluster, suffix: &str) -> Self {
        let file = kubestead_engine::workspace::read_cluster(&cluster.path("cluster.yaml")).unwrap();
        let runtime = Runtime::new().unwrap();
        let cache = Cache::from_environment().unwrap();
        let provider =
            kubestead_providers::for_cluster(&file.cluster, &cluster.path("cluster.yaml"), &Default::default(), &cache);
        let transport = runtime.block_on(provider.transport(&cluster.node(suffix).parse().unwrap())).unwrap();
        let Reach::Agent(channel, carrier) = runtime.block_on(transport.reach(WAIT_TIMEOUT, Duration::from_secs(30)))
        else {
            panic!("no agent answers")
        };
        Self { channel, carrier, runtime }
    }

    pub fn call(&mut self, request: Request) -> Result<Response, String> {
        self.runtime
            .block_on(self.channel.call(&request, &[], WAIT_TIMEOUT))
            .map(|(response, _)| response)
            .map_err(|error| error.to_string())
    }

    pub fn report(&mut self) -> Report {
        let Ok(Response::Report(report)) = self.call(Request::Report { since: None }) else { panic!("no report") };
        *report
    }

    pub fn take_lease(&mut self) {
        let holder = Holder {
            run: 1,
            command: "apply".into(),
            user: "other".into(),
            host: "laptop".into(),
            pid: 7,
            since: jiff::Timestamp::now(),
        };
        assert!(matches!(self.call(Request::Lease(holder)), Ok(Response::Done)));
    }

    pub fn relay(mut self, node: &str) -> Self {
        self.call(Request::Relay(node.parse().unwrap())).unwrap();
        let channel = self.runtime.block_on(Channel::open(self.channel.into_stream())).unwrap();
        Self { channel, carrier: self.carrier, runtime: self.runtime }
    }
}
