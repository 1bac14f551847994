//! Requests with a pod's address that come from another pod. The node's `rp_filter` drops them after we have seen them.

use std::time::Duration;

use proxy_common::{Protocol, Scheduler};

use crate::kernel::Hook;
use crate::network::*;
use crate::packet::*;
use crate::rig::{Rig, everywhere, frame};
use crate::service::*;

fn forge(rig: &Rig, packet: &Packet) {
    let (hook, device) = (Hook::Ingress, Device::OtherPod);
    rig.run(hook, device, &frame(hook, device, &packet.bytes()))
        .unwrap();
}

/// Each flow's state and way back, and all that the maps say of clients and backends.
fn state(rig: &Rig) -> String {
    rig.shell(
        "for family in v4 v6; do
            bpftool -j map dump pinned $PINS/flows_$family | jq -c 'map(.formatted.value | [.state, .client]) | sort'
            bpftool -j map dump pinned $PINS/health_$family
            bpftool -j map dump pinned $PINS/affinity_$family
        done",
    )
}

#[test]
fn a_forged_request_changes_nothing_of_its_flow() {
    everywhere(|rig, family| {
        rig.serve(&Service::of([REMOTE_POD, REMOTE_POD.plus(1)]).by(Scheduler::RoundRobin));
        let frontend = CLUSTER_IP.at(family, PORT);
        let connection = rig.connect(POD.at(family, 40000), frontend);
        let unanswered = Packet::first(Protocol::Tcp, POD.at(family, 40001), frontend);
        let datagram = Packet::first(Protocol::Udp, POD.at(family, 40000), frontend);
        rig.forward(&unanswered);
        rig.exchange(&datagram);
        // By now each direction is looked at in full again, and a second SYN would count as a failure.
        std::thread::sleep(Duration::from_millis(3200));
        let before = state(rig);
        assert!(before.contains("device"), "{before}");
        let request = &connection.request;
        for packet in [
            datagram,
            unanswered,
            request.then(ACK, 1000),
            request.then(FIN | ACK, 1),
            request.then(RST, 1),
        ] {
            forge(rig, &packet);
            assert_eq!(state(rig), before, "{packet:?}");
        }
        connection.assert_works(rig);
    });
}

#[test]
fn a_forged_first_packet_leaves_no_affinity_and_blames_no_backend() {
    everywhere(|rig, family| {
        rig.serve(&Service {
            affinity_seconds: 600,
            ..Service::of([REMOTE_POD, REMOTE_POD.plus(1)])
        });
        let entries = || {
            rig.shell(&format!("for map in affinity health; do bpftool -j map dump pinned $PINS/${{map}}_v{} | jq length; done | xargs", family as u8))
        };
        let syn = |port| {
            Packet::first(
                Protocol::Tcp,
                POD.at(family, port),
                CLUSTER_IP.at(family, PORT),
            )
        };
        forge(rig, &syn(40000));
        std::thread::sleep(Duration::from_secs(1));
        forge(rig, &syn(40000));
        assert_eq!(entries(), "0 0\n");
        rig.forward(&syn(40001));
        assert_eq!(entries(), "1 0\n");
    });
}
