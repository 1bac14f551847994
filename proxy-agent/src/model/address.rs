//! Addresses as Kubernetes accepts them, which is more than the standard library does.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;

/// Leading zeros are decimal, spaces around are ignored, and an IPv4-mapped address is IPv4.
pub fn parse_ip(text: &str) -> Option<IpAddr> {
    parse_as_written(text.trim()).map(|address| address.to_canonical())
}

/// As [`parse_ip`]. Host bits are cleared.
pub fn parse_cidr(text: &str) -> Option<IpNet> {
    let (address, length) = text.trim().split_once('/')?;
    let (written, mut length) = (parse_as_written(address)?, decimal(length)?);
    let mut address = written;
    if written != written.to_canonical() && length >= 96 {
        (address, length) = (written.to_canonical(), length - 96);
    }
    IpNet::new(address, length).ok().map(|net| net.trunc())
}

fn parse_as_written(text: &str) -> Option<IpAddr> {
    let Some((head, tail)) = text.rsplit_once(':') else {
        return parse_v4(text).map(IpAddr::V4);
    };
    let strict = |text: &str| text.parse::<Ipv6Addr>().ok().map(IpAddr::V6);
    strict(text).or_else(|| {
        let tail = parse_v4(tail).map_or_else(|| group(tail).to_owned(), |v4| v4.to_string());
        let head: Vec<_> = head.split(':').map(group).collect();
        strict(&format!("{}:{tail}", head.join(":")))
    })
}

/// An IPv6 group without the zeros that make it longer than four digits.
fn group(mut text: &str) -> &str {
    while let Some(rest) = text.strip_prefix('0').filter(|rest| rest.len() >= 4) {
        text = rest;
    }
    text
}

fn parse_v4(text: &str) -> Option<Ipv4Addr> {
    let mut parts = text.split('.');
    let mut octet = || decimal(parts.next()?);
    let address = Ipv4Addr::new(octet()?, octet()?, octet()?, octet()?);
    parts.next().is_none().then_some(address)
}

fn decimal(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_in_kubernetes() {
        for (text, meant) in [
            ("010.000.0.009", "10.0.0.9"),
            (" 10.0.0.1 ", "10.0.0.1"),
            ("::ffff:10.0.0.010", "10.0.0.10"),
            ("FD00:00001::0001", "fd00:1::1"),
        ] {
            assert_eq!(parse_ip(text), Some(meant.parse().unwrap()), "{text}");
        }
        for text in [
            "",
            "1.2.3",
            "1.2.3.4.5",
            "1.2.3.256",
            "+1.2.3.4",
            "fe80::1%eth0",
            "::é",
        ] {
            assert_eq!(parse_ip(text), None, "{text}");
        }
    }

    #[test]
    fn ranges_read_as_in_kubernetes() {
        for (text, meant) in [
            (" 192.168.01.77/024 ", "192.168.1.0/24"),
            ("::ffff:10.1.2.3/104", "10.0.0.0/8"),
            ("fd00::1/64", "fd00::/64"),
        ] {
            assert_eq!(parse_cidr(text), Some(meant.parse().unwrap()), "{text}");
        }
        for text in ["10.0.0.0", "10.0.0.0/33", "10.0.0.0/", "::/129"] {
            assert_eq!(parse_cidr(text), None, "{text}");
        }
    }
}
