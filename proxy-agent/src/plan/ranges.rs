//! A port's source ranges.

use ipnet::IpNet;
use proxy_common::{Address, ServiceId, SourceRangeKey, Stored};
use zerocopy::TryFromBytes;

use super::Map;
use super::writer::{Writer, Written};

/// Sorted, with no host bits.
#[derive(Default, PartialEq, Eq)]
pub struct Ranges(pub Vec<IpNet>);

impl Ranges {
    pub fn new(ranges: &[IpNet]) -> Self {
        let mut ranges: Vec<_> = ranges.iter().map(IpNet::trunc).collect();
        ranges.sort_unstable();
        ranges.dedup();
        Self(ranges)
    }

    pub fn widen<A: Address>(&mut self, writer: &mut Writer, id: ServiceId, to: &Self) -> Written {
        for range in &to.0 {
            if let (Err(at), Some(key)) = (self.0.binary_search(range), encode::<A>(id, range)) {
                writer.put(id, Map::SourceRanges(A::FAMILY), &key, &1_u8)?;
                self.0.insert(at, *range);
            }
        }
        Ok(())
    }

    pub fn narrow<A: Address>(&mut self, writer: &mut Writer, id: ServiceId, to: &Self) -> Written {
        for at in (0..self.0.len()).rev() {
            let range = &self.0[at];
            if let (Err(_), Some(key)) = (to.0.binary_search(range), encode::<A>(id, range)) {
                writer.delete(id, Map::SourceRanges(A::FAMILY), &key)?;
                self.0.remove(at);
            }
        }
        Ok(())
    }
}

/// A trie's key: the length of the prefix, which covers the id too, and then the prefix.
fn encode<A: Address>(service: ServiceId, range: &IpNet) -> Option<Vec<u8>> {
    let address = A::from_ip(range.addr())?;
    let bits = ServiceId::BITS + u32::from(range.prefix_len());
    Some(
        [
            bits.as_bytes(),
            SourceRangeKey { service, address }.as_bytes(),
        ]
        .concat(),
    )
}

pub fn decode<A: Address + TryFromBytes>(key: &[u8]) -> Option<(ServiceId, IpNet)> {
    let (bits, key) = key.split_first_chunk()?;
    let key = SourceRangeKey::<A>::try_read_from_bytes(key).ok()?;
    let length = u32::from_ne_bytes(*bits).checked_sub(ServiceId::BITS)?;
    let range = IpNet::new(key.address.to_ip(), length.try_into().ok()?).ok()?;
    Some((key.service, range.trunc()))
}
