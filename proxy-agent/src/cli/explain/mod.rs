//! `proxy-agent explain`: where a new connection would go, and why.
//!
//! The decision is made from the pinned maps with the datapath's own rules. Only the endpoints
//! that are in no map have to be asked of the running agent.

mod decision;
mod explanation;
mod pick;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result, ensure};
use clap::Args;
use proxy_common::{Family, Protocol, V4, V6};

use self::decision::Connection;
use self::explanation::Explanation;
use super::Pins;
use super::filter::{in_datapath, protocol};
use super::output::{Format, Output};
use crate::config::parse;
use crate::model::address::parse_ip;

const EXAMPLES: &str = "\
Examples:
  proxy-agent explain 10.96.0.10:53 --from=10.244.1.7 --protocol=udp
  proxy-agent explain 192.0.2.11:30080 --from=198.51.100.4     a NodePort, from outside
  proxy-agent explain '[fd00:96::a]:443' --output=json         from this node";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Explain {
    /// What the client connects to
    #[arg(value_name = "ADDRESS:PORT", value_parser = destination)]
    destination: SocketAddr,
    /// The client's address [default: this node's]
    #[arg(long, value_name = "IP", value_parser = parse::ip)]
    from: Option<IpAddr>,
    /// tcp, udp or sctp [default: each that the port has]
    #[arg(long, value_parser = protocol)]
    protocol: Option<Protocol>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pins: Pins,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let explanations = self.explain()?;
        let mut out = io::stdout().lock();
        if self.output.format == Format::Json {
            serde_json::to_writer_pretty(&mut out, &explanations).map_err(io::Error::from)?;
            return Ok(writeln!(out)?);
        }
        for (index, explanation) in explanations.iter().enumerate() {
            if index > 0 {
                writeln!(out)?;
            }
            explanation.write(&mut out)?;
        }
        Ok(())
    }

    /// One for each protocol that is served, or else one that says that none is.
    fn explain(&self) -> Result<Vec<Explanation>> {
        let (destination, pin_path) = (self.destination, &self.pins.pin_path);
        let source = self.from.map_or_else(|| own_source(destination), Ok)?;
        let family = Family::of(destination.ip());
        ensure!(
            Family::of(source) == family,
            "--from={source} and {destination} are of different families"
        );
        let every = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
        let mut explanations = Vec::new();
        for protocol in every
            .into_iter()
            .filter(|&p| self.protocol.is_none_or(|wanted| wanted == p))
        {
            let connection = Connection {
                pin_path,
                source,
                destination,
                protocol,
            };
            let explanation = match family {
                Family::V4 => connection.explain::<V4>(),
                Family::V6 => connection.explain::<V6>(),
            };
            explanations.push(in_datapath(pin_path, explanation)?);
        }
        if explanations
            .iter()
            .any(|explanation| explanation.service.is_some())
        {
            explanations.retain(|explanation| explanation.service.is_some());
        } else {
            explanations.truncate(1);
        }
        Ok(explanations)
    }
}

fn destination(text: &str) -> Result<SocketAddr, &'static str> {
    let parse = || {
        let (host, port) = text.rsplit_once(':')?;
        let bracketed = host
            .strip_prefix('[')
            .and_then(|host| host.strip_suffix(']'));
        let host = bracketed.or((!host.contains(':')).then_some(host))?;
        Some(SocketAddr::new(parse_ip(host)?, port.parse().ok()?))
    };
    parse().ok_or("must be an address and a port, as in 10.96.0.1:443 or [fd00::1]:443")
}

/// Connecting a UDP socket sends nothing, but has the kernel choose a source address.
fn own_source(destination: SocketAddr) -> Result<IpAddr> {
    let any = if destination.is_ipv4() {
        "0.0.0.0:0"
    } else {
        "[::]:0"
    };
    let chosen = UdpSocket::bind(any).and_then(|socket| {
        socket.connect(destination)?;
        socket.local_addr()
    });
    Ok(chosen
        .context("this node has no route there; name a client with --from")?
        .ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_destination_needs_a_port_that_cannot_be_part_of_the_address() {
        assert_eq!(
            destination("[::ffff:10.0.0.1]:80"),
            destination("010.0.0.1:80")
        );
        assert_eq!(destination("[fd00::1]:80").unwrap().port(), 80);
        for text in ["10.0.0.1", "fd00::1:80", "web:80", "10.0.0.1:70000"] {
            assert!(destination(text).is_err(), "{text}");
        }
    }
}
