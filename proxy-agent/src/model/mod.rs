//! Kubernetes' rules: from Services, EndpointSlices and the Node to what each port should do.

pub(crate) mod address;
mod backends;
mod claims;
mod cluster;
mod evaluate;
mod gates;
mod nodes;
mod object;
mod placement;
mod policies;
mod pool;
mod port;
mod problem;
mod references;
mod selector;
mod sources;
mod steering;
mod weighted_pods;

pub use backends::*;
pub use cluster::*;
pub use evaluate::*;
pub(crate) use gates::FeatureGates;
pub use nodes::*;
pub use object::*;
pub(crate) use placement::*;
pub use policies::*;
pub use port::*;
pub use problem::*;
pub(crate) use selector::*;
pub use steering::*;
pub use weighted_pods::WeightedPods;
