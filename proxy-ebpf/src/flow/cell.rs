//! How a flow ends its entries in the fast path's cache, on every CPU: by raising their generation.

use proxy_common::fast_path::cell_of;
use proxy_common::flow_table::Flow;
use proxy_common::{Address, Tuple};

use crate::maps::{FAST_PATH_CELLS, Lookup};
use crate::{constants, kernel};

/// To be called after the change to the flow.
#[inline(always)]
pub fn raise<A: Address>(flow: &Flow<A>) {
    raise_at(of(flow));
}

#[inline(always)]
pub fn of<A: Address>(flow: &Flow<A>) -> u32 {
    let (client, origin) = (&flow.inside.source, &flow.origin);
    cell_of(
        [client, &origin.frontend],
        [origin.client_port, origin.frontend_port],
    )
}

/// For traffic that has no flow.
#[inline(always)]
pub fn of_tuple<A: Address>(tuple: &Tuple<A>) -> u32 {
    cell_of(
        [&tuple.source, &tuple.destination],
        [tuple.source_port, tuple.destination_port],
    )
}

#[inline(always)]
pub fn raise_at(cell: u32) {
    if constants::has_fast_path()
        && let Some(cell) = FAST_PATH_CELLS.find(&cell)
    {
        kernel::add_to_word(&mut cell.generation, 1);
    }
}

#[inline(always)]
pub fn generation(cell: u32) -> Option<u32> {
    (FAST_PATH_CELLS.find(&cell)).map(|cell| kernel::load(&cell.generation))
}
