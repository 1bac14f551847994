//! Kubernetes' rules: from Services, EndpointSlices and the Node to what each port should do.

mod port;

pub use port::*;
