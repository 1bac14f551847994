//! Metrics that are read at each scrape, and the text that scrapers get.

use std::fmt;
use std::path::Path;

use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub fn register(_registry: &mut Registry, _pin_path: &Path) {}

pub fn encode(registry: &Registry) -> Result<String, fmt::Error> {
    let mut text = String::new();
    prometheus_client::encoding::prometheus_text::encode(&mut text, registry)?;
    Ok(text)
}
