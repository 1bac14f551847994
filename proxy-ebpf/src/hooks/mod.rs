//! The entry points: they decide which step a packet takes next, and leave the steps to others.

mod adopt;
mod socket;
mod stages;
mod tc;
mod xdp;
