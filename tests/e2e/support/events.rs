//! Kubernetes Events.

use super::*;

/// Waits for a Warning of ours on the object `name` whose message has `words`, and returns all such Events.
/// The API server posts its own, as when it sees a Service before its IPAddress.
pub fn await_warnings(lab: &Lab, name: &str, words: &str) -> Result<Vec<Value>> {
    eventually(|| {
        let list = lab.api()?.get(&format!(
            "/api/v1/events?fieldSelector=type=Warning,source=ebpf-proxy,involvedObject.name={name}"
        ))?;
        let mut events = list["items"].as_array().cloned().unwrap_or_default();
        events.retain(|event| {
            event["message"]
                .as_str()
                .is_some_and(|message| message.contains(words))
        });
        ensure!(
            !events.is_empty(),
            "no Warning on {name} says {words:?}: {list}"
        );
        Ok(events)
    })
}
