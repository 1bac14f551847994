//! A program that uses every released public item, one to a line: each function with its signature,
//! each struct with all its fields, each enum with all its variants, and each type's traits. The
//! test is that it compiles. Lines are added at a release, and never changed.

#![allow(dead_code, reason = "nothing here is called")]
#![allow(
    clippy::all,
    reason = "it mirrors the released signatures, whatever their style"
)]

#[rustfmt::skip]
mod agent;
#[rustfmt::skip]
mod common;
