//! Checksum arithmetic for a packet that changes in a few words.

use core::hint::black_box;

use crate::Address;

/// A ones'-complement sum of words as they lie in memory, not yet folded.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn of<const N: usize>(words: &[u32; N]) -> Self {
        words
            .iter()
            .fold(Self::default(), |sum, &word| sum.plus(word))
    }

    /// What TCP, UDP and ICMPv6 checksums cover of the IP header.
    #[inline(always)]
    pub fn pseudo_header<A: Address>(source: &A, destination: &A, protocol: u8, len: u32) -> Self {
        Self::of(&source.words())
            .and(Self::of(&destination.words()))
            .plus(u32::from(protocol).to_be())
            .plus(len.to_be())
    }

    #[inline(always)]
    pub fn plus(self, word: u32) -> Self {
        Self(self.0 + u64::from(word))
    }

    #[inline(always)]
    pub fn and(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    /// Adds what it takes to turn `old` into `new`.
    #[inline(always)]
    pub fn replacing(self, old: u32, new: u32) -> Self {
        self.plus(!old).plus(new)
    }

    #[inline(always)]
    pub fn replacing_address<A: Address>(self, old: &A, new: &A) -> Self {
        (0..A::WORDS).fold(self, |sum, index| {
            sum.replacing(old.word(index), new.word(index))
        })
    }

    #[inline(always)]
    pub fn to_u32(self) -> u32 {
        let sum = (self.0 & 0xffff_ffff) + (self.0 >> 32);
        (sum + (sum >> 32)) as u32
    }

    #[inline(always)]
    pub fn to_u16(self) -> u16 {
        let sum = self.to_u32();
        let sum = (sum & 0xffff) + (sum >> 16);
        (sum + (sum >> 16)) as u16
    }

    /// The checksum field after this change to the data (RFC 1624, equation 3).
    #[inline(always)]
    pub fn applied_to(self, checksum: u16) -> u16 {
        !self.plus(u32::from(!checksum)).to_u16()
    }
}

/// CRC32c's polynomial, bit-reflected: x^0 is the top bit.
const CASTAGNOLI: u32 = 0x82f6_3b78;

/// x^8, which moves a CRC on by one byte.
pub const CRC_ONE_BYTE: u32 = 1 << 23;

/// Multiplies two polynomials modulo CRC32c's.
///
/// A CRC is linear: when a packet's first word changes by `delta`, its CRC changes by `delta` times
/// [`CRC_ONE_BYTE`] to the power of the packet's length. So SCTP's payload is never read.
#[inline(always)]
pub const fn crc_multiply(mut left: u32, mut right: u32) -> u32 {
    let mut product = 0;
    let mut bit = 0;
    while bit < 32 {
        // LLVM makes a branch or a mask of a product with one bit, and either can double the verifier's work at each step.
        product ^= right * black_box(left >> 31);
        right = (right >> 1) ^ (CASTAGNOLI * black_box(right & 1));
        left <<= 1;
        bit += 1;
    }
    product
}
