//! The source addresses that the node's own sockets use.

use std::io;
use std::net::IpAddr;

use crate::proc_net;

/// One for each connected TCP or UDP socket, those in TIME-WAIT among them.
pub fn source_addresses() -> io::Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    for table in ["tcp", "udp", "tcp6", "udp6"] {
        addresses.extend(proc_net::read(table)?.lines().filter_map(source));
    }
    Ok(addresses)
}

/// The kernel prints an address as 32-bit words in its own byte order.
fn source(line: &str) -> Option<IpAddr> {
    let mut ends = line.split_whitespace().skip(1);
    let ((local, _), (_, remote_port)) =
        (ends.next()?.split_once(':')?, ends.next()?.split_once(':')?);
    let word = |index: usize| u32::from_str_radix(local.get(8 * index..8 * index + 8)?, 16).ok();
    let octets: Vec<_> = (0..4).map_while(word).flat_map(u32::to_ne_bytes).collect();
    let address = match <[u8; 4]>::try_from(&octets[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(octets).ok()?),
    };
    (remote_port != "0000").then_some(address.to_canonical())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv6Addr;

    use super::*;

    fn line(local: &[u8], remote_port: &str) -> String {
        let words = local.as_chunks().0.iter();
        let local: String = words
            .map(|&word| format!("{:08X}", u32::from_ne_bytes(word)))
            .collect();
        format!("  7: {local}:9C40 {local}:{remote_port} 01 00000000:00000000")
    }

    #[test]
    fn only_a_connected_socket_has_a_source() {
        let v6 = |text: &str| text.parse::<Ipv6Addr>().unwrap().octets();
        let cases = [
            (line(&[10, 96, 0, 1], "01BB"), Some("10.96.0.1")),
            (line(&v6("fd00:96::a"), "0035"), Some("fd00:96::a")),
            (line(&v6("::ffff:10.96.0.1"), "01BB"), Some("10.96.0.1")),
            (line(&[10, 96, 0, 10], "0000"), None),
            ("  sl  local_address rem_address   st".to_owned(), None),
        ];
        for (line, expected) in cases {
            assert_eq!(source(&line), expected.map(|ip| ip.parse().unwrap()));
        }
    }
}
