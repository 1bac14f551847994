//! Other people's TC programs on our devices.

use std::ffi::CString;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use super::everyone_is_served;
use crate::support::*;

matrix!(once:
    another_program_runs_between_our_hooks(lab().proxies(0)),
    a_policy_engine_that_ends_the_chain_is_named(lab().proxies(0)),
);

const ACCEPT: u32 = 0;
const DROP: u32 = 2;

fn bpf(command: libc::c_long, attributes: &[u8]) -> io::Result<libc::c_long> {
    // SAFETY: the kernel only reads the attributes, and what they point to outlives the call.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            attributes.as_ptr(),
            attributes.len(),
        )
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// Attaches a program with this name that gives every packet `verdict`.
fn attach(lab: &Lab, place: &str, name: &str, verdict: u32) -> Result<()> {
    const PROG_LOAD: libc::c_long = 5;
    const OBJ_PIN: libc::c_long = 6;
    const SCHED_CLS: u32 = 3;
    let address = |pointer: *const u8| (pointer as u64).to_ne_bytes();
    // r0 = verdict; exit
    let code = [
        [0xb7, 0, 0, 0],
        verdict.to_ne_bytes(),
        [0x95, 0, 0, 0],
        [0; 4],
    ]
    .concat();
    let kind_and_length = [SCHED_CLS, 2].map(u32::to_ne_bytes).concat();
    let load = [
        &kind_and_length,
        &address(code.as_ptr())[..],
        &address(c"MIT".as_ptr().cast()),
        &[0; 24],
        name.as_bytes(),
    ]
    .concat();
    let descriptor = bpf(PROG_LOAD, &load)? as i32;
    // SAFETY: the call has just made this descriptor.
    let _program = unsafe { OwnedFd::from_raw_fd(descriptor) };

    // On the file system of a node that runs no agent.
    let pin = lab.nodes[2].pin_path.join(name).display().to_string();
    let path = CString::new(pin.clone())?;
    bpf(
        OBJ_PIN,
        &[
            &address(path.as_ptr().cast())[..],
            &descriptor.to_ne_bytes(),
        ]
        .concat(),
    )?;
    let (device, direction) = place.split_once(' ').context("no direction")?;
    lab.nodes[0].sh(format!(
        "tc qdisc replace dev {device} clsact
        tc filter add dev {device} {direction} bpf object-pinned {pin} direct-action
        rm {pin}"
    ))?;
    Ok(())
}

fn another_program_runs_between_our_hooks(lab: &Lab) -> Result<()> {
    let [node, there, _] = &lab.nodes;
    for place in ["pod0 ingress", "eth0 ingress"] {
        attach(lab, place, "accept_all", ACCEPT)?;
    }
    start(lab, &[])?;
    everyone_is_served(lab)?;

    // It still has the last word on a packet that we have translated.
    let service = lab.create(Service::cluster_ip().backends(&[&there.pods[0]]))?;
    for place in ["pod1 ingress", "pod1 egress"] {
        let ask = |family: Family| node.pods[1].answer(service.on_cluster_ip(family.udp()));
        lab.families()
            .try_for_each(|family| ask(family).map(drop))?;
        attach(lab, place, "drop_all", DROP)?;
        lab.families().try_for_each(|family| {
            node.pods[1].fails(service.on_cluster_ip(family.udp()), Failure::TimedOut)
        })?;
        node.sh(format!("tc filter delete dev {place}"))?;
    }

    node.stop_proxy(Signal::TERM)?;
    node.cli(&["cleanup"])?;
    ensure_mentions(
        &node.sh("tc filter show dev pod0 ingress")?,
        &["accept_all"],
    )
}

fn a_policy_engine_that_ends_the_chain_is_named(lab: &Lab) -> Result<()> {
    let node = &lab.nodes[0];
    // The names and places of AWS's network policy agent's programs.
    attach(lab, "pod1 egress", "handle_ingress", ACCEPT)?;
    attach(lab, "pod1 ingress", "handle_egress", ACCEPT)?;
    let agent = node.spawn("proxy", &mut node.proxy_command(&Proxy::agent(), &[""; 0]))?;
    eventually(|| ensure_mentions(&agent.log()?, &["pod1", "policy"]))
}
