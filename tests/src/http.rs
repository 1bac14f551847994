//! HTTP from inside a host.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use ureq::config::ConfigBuilder;
use ureq::typestate::AgentScope;
use ureq::{Agent, Body, http};

use crate::{Host, PATIENCE};

#[derive(Debug)]
pub struct Response {
    pub status: u16,
    pub headers: http::HeaderMap,
    pub body: String,
}

impl Response {
    pub(crate) fn read(response: http::Response<Body>) -> Result<Self> {
        let (head, mut body) = response.into_parts();
        let body = body.with_config().limit(u64::MAX).read_to_string()?;
        Ok(Self {
            status: head.status.as_u16(),
            headers: head.headers,
            body,
        })
    }

    pub fn json(&self) -> Result<serde_json::Value> {
        serde_json::from_str(&self.body).with_context(|| format!("not JSON: {}", self.body))
    }
}

pub(crate) fn client() -> ConfigBuilder<AgentScope> {
    Agent::config_builder()
        .proxy(None)
        .http_status_as_error(false)
        .timeout_recv_response(Some(PATIENCE))
        .timeout_connect(Some(PATIENCE))
}

impl Host {
    pub fn get(&self, address: impl Into<SocketAddr>, path: &str) -> Result<Response> {
        let url = format!("http://{}{path}", address.into());
        self.enter(|| Response::read(client().build().new_agent().get(&url).call()?))
            .with_context(|| format!("{self}: GET {url}"))
    }
}
