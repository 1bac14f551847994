//! IPv4, IPv6, and nodes that lack one of them.

use std::net::IpAddr;

use crate::support::*;

matrix!(tc_and_xdp: a_service_answers_in_its_own_families_only);
matrix!(once: an_ipv6_socket_reaches_an_ipv4_service);
matrix!(everywhere: ipv6_disabled(lab().stack(Stack::V4Only)), ipv6_only(lab().stack(Stack::V6Only)));
matrix!(once: an_ipv6_only_cluster(cluster().stack(Stack::V6Only)));

use serves_everyone as an_ipv6_only_cluster;
use serves_everyone as ipv6_disabled;
use serves_everyone as ipv6_only;

fn serves_everyone(lab: &Lab) -> Result<()> {
    let [local, remote, here, there] = every_kind_of_backend(lab);
    let backends = [local, remote, here, there, &lab.nodes[0].pods[0]];
    let service = lab.create(Service::node_port().backends(&backends))?;
    all_reach(&paths(lab, &service), &backends)
}

fn a_service_answers_in_its_own_families_only(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    for family in lab.families() {
        // With slices in both families, as after a change to single stack.
        let dual = Service::node_port().backends(&[backend]);
        dual.objects(lab.stack())[1..]
            .iter()
            .try_for_each(|slice| lab.apply(slice))?;
        let service = lab.create(dual.families(&[family]))?;
        for channel in lab.channels() {
            let request = service.on_node(&lab.nodes[0], channel);
            if channel.family == family {
                lab.outside.reaches(request, &[backend])?;
            } else {
                lab.outside.fails(request, Failure::Refused)?;
            }
        }
    }
    Ok(())
}

fn an_ipv6_socket_reaches_an_ipv4_service(lab: &Lab) -> Result<()> {
    let backend = &lab.nodes[1].pods[0];
    let service = lab.create(
        Service::node_port()
            .families(&[Family::V4])
            .backends(&[backend]),
    )?;
    for (client, request) in paths(lab, &service) {
        if let IpAddr::V4(address) = request.to.ip() {
            client.reaches(
                Request::new(
                    (address.to_ipv6_mapped(), request.to.port()),
                    request.transport,
                ),
                &[backend],
            )?;
        }
    }
    Ok(())
}
