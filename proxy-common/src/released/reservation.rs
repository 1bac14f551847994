//! The layout of format 1's map `reservations`: one bit for each hash of a reply's tuple.

use crate::fingerprint::hash;
use crate::{Address, Side, Tuple};

/// Four million bits in all, so that 100,000 connections cost 1 port in 40.
pub const RESERVATION_PAGES: u32 = 128;
pub const RESERVATION_PAGE_BYTES: usize = 4096;

pub type ReservationPage = [u8; RESERVATION_PAGE_BYTES];

/// The place of a tuple's bit.
#[derive(Clone, Copy)]
pub struct Reservation {
    pub page: u32,
    bit: u32,
}

impl Reservation {
    #[inline(always)]
    pub fn of<A: Address>(reply: &Tuple<A>) -> Self {
        // Netfilter holds a tuple on whichever side we would meet it.
        let hash = hash(reply, Side::Ingress);
        Self {
            page: hash >> (u32::BITS - RESERVATION_PAGES.ilog2()),
            bit: hash % (u8::BITS * RESERVATION_PAGE_BYTES as u32),
        }
    }

    #[inline(always)]
    pub fn is_in(self, page: &ReservationPage) -> bool {
        page[self.bit as usize / 8] >> (self.bit % 8) & 1 != 0
    }

    pub fn add_to(self, page: &mut ReservationPage) {
        page[self.bit as usize / 8] |= 1 << (self.bit % 8);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Protocol, V4};

    fn to_backends(hosts: core::ops::Range<u8>) -> impl Iterator<Item = Reservation> {
        let address = |octets| V4 { octets };
        hosts.flat_map(move |host| {
            (10_000..20_000).map(move |port| {
                Reservation::of(&Tuple {
                    source: address([10, 244, 2, host]),
                    source_port: 8080,
                    ..Tuple::towards(address([192, 0, 2, 1]), port, Protocol::Tcp)
                })
            })
        })
    }

    #[test]
    fn a_busy_node_finds_every_reservation_and_leaves_most_other_tuples_free() {
        let mut pages = [[0; RESERVATION_PAGE_BYTES]; RESERVATION_PAGES as usize];
        to_backends(0..10).for_each(|held| held.add_to(&mut pages[held.page as usize]));
        let is_reserved = |tuple: &Reservation| tuple.is_in(&pages[tuple.page as usize]);

        assert!(to_backends(0..10).all(|held| is_reserved(&held)));
        let passed_over = to_backends(10..20).filter(is_reserved).count();
        assert!(passed_over < 2500, "{passed_over} of 100,000");
    }
}
