//! The text in `names`, by which a port's id outlives the agent.

use proxy_common::ServiceName;

use crate::model::{ObjectName, PortName};

pub fn encode_name(service: &ObjectName, port: &PortName) -> ServiceName {
    let mut name = ServiceName {
        text: [0; _],
        protocol: port.protocol,
        family: port.family,
    };
    let text = format!("{service}:{}", port.name);
    for (to, from) in name.text.iter_mut().zip(text.bytes()) {
        *to = from;
    }
    name
}

/// `None` for a text that the agent did not write.
pub fn decode_name(name: &ServiceName) -> Option<(ObjectName, PortName)> {
    let text = str::from_utf8(&name.text).ok()?.trim_end_matches('\0');
    let (namespace, rest) = text.split_once('/')?;
    let (service, port) = rest.rsplit_once(':')?;
    let port = PortName {
        name: port.into(),
        protocol: name.protocol,
        family: name.family,
    };
    Some((ObjectName::new(namespace, service), port))
}
