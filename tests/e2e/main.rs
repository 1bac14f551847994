//! End-to-end tests. They need root; `cargo xtask test` sets up the rest.

mod lab;
