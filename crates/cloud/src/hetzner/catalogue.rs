//! Hetzner's offers and their prices, which are read once in a run.

use anyhow::Result;
use jiff::Timestamp;
use kubestead_spec::cloud_state::{Catalogue, Offer, Prices};
use serde_json::Value;

use super::client::Client;
use super::model::{BalancerType, Location, ServerType, amount, monthly};

const DEFAULT_TYPE: &str = "cx23";
const DEFAULT_IMAGE: &str = "debian-13";

pub(super) struct Offers {
    pub locations: Vec<Location>,
    pub balancers: Vec<BalancerType>,
    servers: Vec<ServerType>,
    pricing: Value,
}

impl Offers {
    pub async fn read(client: &Client) -> Result<Self> {
        let (locations, balancers, servers, mut pricing) = tokio::try_join!(
            client.list("locations", None),
            client.list("load_balancer_types", None),
            client.list("server_types", None),
            client.get("pricing"),
        )?;
        Ok(Self { locations, balancers, servers, pricing: pricing["pricing"].take() })
    }

    pub fn network_zone(&self, location: &str) -> Option<&str> {
        self.locations.iter().find(|known| known.name == location).map(|known| known.network_zone.as_str())
    }

    /// Returns the catalogue for one location. `balancer` holds the load balancer's monthly price now, and its price as
    /// the cluster file describes it.
    pub fn at(&self, location: &str, balancer: (f64, f64)) -> Catalogue {
        let addresses =
            self.pricing["primary_ips"].as_array().into_iter().flatten().find(|kind| kind["type"] == "ipv4");
        let address = addresses.and_then(|kind| monthly(kind["prices"].as_array()?, location)).unwrap_or_default();
        let offer = |kind: &ServerType| {
            let here = kind.locations.iter().find(|place| place["name"] == location)?;
            let ends =
                here["deprecation"]["unavailable_after"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
            let available = here["available"] != false && ends.is_none_or(|ends| ends > Timestamp::now());
            let monthly = monthly(&kind.prices, location).map(|own| own + address);
            Some((kind.name.clone(), Offer { arch: kind.arch(), disk: Some(kind.disk as u32), available, monthly }))
        };
        let currency = self.pricing["currency"].as_str();
        let volume = amount(&self.pricing["volume"]["price_per_gb_month"]);
        Catalogue {
            default_type: DEFAULT_TYPE.into(),
            default_image: DEFAULT_IMAGE.into(),
            types: self.servers.iter().filter_map(offer).collect(),
            prices: currency.zip(volume).map(|(currency, volume_per_gb)| Prices {
                currency: currency.into(),
                volume_per_gb,
                balancer,
            }),
        }
    }
}
